// The TMA descriptors and boxes with which a `TmaLoader` fills each kind of pipeline stage.
#pragma once

#include <cstdint>

#include "bitlane/arch/tensor_map.h"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/threadblock/load/l2_policy.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// Describes the FP8 codes of the weights, and those of the activations unless they are gathered.
template <class Stage>
struct Fp8TmaDescriptors {
  static constexpr int kWeightBytes = sizeof(Stage::SwizzledOperands::b);

  CUtensorMap a;  ///< The coordinates are (k, m).
  /// The coordinates are (k, n, matrix). Each part of each group is one matrix.
  CUtensorMap b;
  int parts;
  bool has_operand_a;
  L2Policy l2_policy;

  static Fp8TmaDescriptors make(const Problem& problem, const LaunchConfig& launch_config) {
    const Shape& shape = problem.shape;
    const arch::TensorMapAxis k{shape.k, 1, Stage::kTileK};
    const int matrices_per_tile = problem.epilogue_params.gated ? 2 : 1;
    const std::int64_t stride = problem.b.stride;
    // Fetching two k-tiles into the L2 at once raises the bandwidth, but delays the first stage of
    // a short kernel.
    constexpr std::int64_t kShortKernelBytes = 256 * 1024;
    const std::int64_t tile_bytes = std::int64_t{Stage::kTileN} * shape.k;
    const bool fetch_two_k_tiles =
        !launch_config.single_wave || tile_bytes > kShortKernelBytes * launch_config.cluster;
    const CUtensorMap b =
        arch::make_tensor_map(problem.b.data, 1,
                              {k,
                               {shape.n, stride, Stage::kTileN / matrices_per_tile},
                               {shape.groups * shape.parts, shape.n * stride, matrices_per_tile}},
                              fetch_two_k_tiles);
    const auto l2_policy =
        L2Policy::make(launch_config, {.bytes = sizeof(typename Stage::SwizzledOperands),
                                       .weight_bytes = kWeightBytes,
                                       .k_tiles_per_fetch = fetch_two_k_tiles ? 2 : 1,
                                       .bytes_in_flight = (Stage::kTileM <= 16 ? 144 : 96) * 1024});
    if (problem.row_sources != nullptr) return {b, b, shape.parts, false, l2_policy};
    const CUtensorMap a = arch::make_tensor_map(
        problem.a.data, 1, {k, {shape.m, problem.a.stride, Stage::kTileM}}, fetch_two_k_tiles);
    return {a, b, shape.parts, true, l2_policy};
  }

  [[nodiscard]] BITLANE_DEVICE int get_stage_bytes() const {
    return kWeightBytes + (has_operand_a ? sizeof(Stage::SwizzledOperands::a) : 0);
  }

  template <class Copy, class Storage>
  BITLANE_DEVICE void load_a(Copy copy, Storage& storage, int stage_index, const WorkTileInfo& tile,
                             int k_tile) const {
    if (!has_operand_a) return;
    copy(a, CacheHint::EVICT_NORMAL, storage.swizzled_operands[stage_index].a,
         k_tile * Stage::kTileK, tile.first_row);
  }

  template <class Copy, class Storage>
  BITLANE_DEVICE void load_b(Copy copy, Storage& storage, int stage_index, const WorkTileInfo& tile,
                             int k_tile) const {
    copy(b, l2_policy.hint, storage.swizzled_operands[stage_index].b, k_tile * Stage::kTileK,
         tile.first_column, tile.group * parts + tile.part);
  }
};

/// Describes the 4-bit weight tiles, and the 16-bit activations unless they are decoded or
/// gathered.
template <class Stage>
struct Fp4TmaDescriptors {
  using WeightTile = typename Stage::WeightTile;
  /// The largest extent of one dimension of a TMA box.
  static constexpr int kSegmentBytes = 256;
  static constexpr int kSegmentsPerWeightTile = sizeof(WeightTile) / kSegmentBytes;
  static constexpr int kWeightBytes = sizeof(typename Stage::UnswizzledOperands);

  CUtensorMap a;  ///< The coordinates are (k, m).
  CUtensorMap b;  ///< The coordinates are (byte, segment, weight tile row, matrix).
  int parts;
  int first_row;
  bool has_operand_a;
  L2Policy l2_policy;

  static Fp4TmaDescriptors make(const Problem& problem, const LaunchConfig& launch_config) {
    const Shape& shape = problem.shape;
    const std::int64_t segments_k = ceil_div(shape.k, WeightTile::kSize) * kSegmentsPerWeightTile;
    const std::int64_t weight_tile_rows = ceil_div(shape.n, WeightTile::kSize);
    const int matrices_per_tile = problem.epilogue_params.gated ? 2 : 1;
    const CUtensorMap b = arch::make_tensor_map(
        problem.b.data, 1,
        {{kSegmentBytes, 1, kSegmentBytes},
         {segments_k, kSegmentBytes, Stage::kWeightTiles * kSegmentsPerWeightTile},
         {weight_tile_rows, segments_k * kSegmentBytes,
          Stage::kTileN / WeightTile::kSize / matrices_per_tile},
         {shape.groups * shape.parts, weight_tile_rows * segments_k * kSegmentBytes,
          matrices_per_tile}});
    const auto l2_policy = L2Policy::make(
        launch_config, {.bytes = sizeof(typename Stage::SwizzledOperands) + kWeightBytes,
                        .weight_bytes = kWeightBytes,
                        .k_tiles_per_fetch = 1,
                        .bytes_in_flight = 72 * 1024});
    if (problem.a.data == nullptr || problem.row_sources != nullptr) {
      return {b, b, shape.parts, shape.first_row, false, l2_policy};
    }
    const CUtensorMap a =
        arch::make_tensor_map(problem.a.data, 2,
                              {{shape.k, 1, WeightTile::kSize},
                               {shape.m - shape.first_row, problem.a.stride, Stage::kTileM}});
    return {a, b, shape.parts, shape.first_row, true, l2_policy};
  }

  [[nodiscard]] BITLANE_DEVICE int get_stage_bytes() const {
    return kWeightBytes + (has_operand_a ? sizeof(typename Stage::SwizzledOperands) : 0);
  }

  template <class Copy, class Storage>
  BITLANE_DEVICE void load_a(Copy copy, Storage& storage, int stage_index, const WorkTileInfo& tile,
                             int k_tile) const {
    if (!has_operand_a) return;
    BITLANE_UNROLL
    for (int weight_tile = 0; weight_tile < Stage::kWeightTiles; ++weight_tile) {
      copy(a, CacheHint::EVICT_NORMAL, storage.swizzled_operands[stage_index].units[weight_tile],
           k_tile * Stage::kTileK + weight_tile * WeightTile::kSize, tile.first_row - first_row);
    }
  }

  template <class Copy, class Storage>
  BITLANE_DEVICE void load_b(Copy copy, Storage& storage, int stage_index, const WorkTileInfo& tile,
                             int k_tile) const {
    copy(b, l2_policy.hint, &storage.unswizzled_operands[stage_index], 0,
         k_tile * Stage::kWeightTiles * kSegmentsPerWeightTile,
         tile.first_column / WeightTile::kSize, tile.group * parts + tile.part);
  }
};

}  // namespace bitlane::gemm::threadblock
