// The loader for GPUs without TMA. One warp copies the weights with `cp.async`. Other warps load
// operand A, with a `RowGatherer` or a `RowDecoder`.
#pragma once

#include <cstdint>

#include "bitlane/arch/copy.cuh"
#include "bitlane/arch/pipeline.cuh"
#include "bitlane/arch/tensor_map.h"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// Copies the FP8 weight codes of a `BlockwiseStage`, and zero-fills elements outside the matrix.
template <class Stage>
struct Fp8CpAsyncLayout {
  const char* data;
  std::int64_t stride;
  Shape shape;

  static Fp8CpAsyncLayout make(const Problem& problem) {
    return {static_cast<const char*>(problem.b.data), problem.b.stride, problem.shape};
  }

  /// Starts the copies of `k_tile` into stage `stage_index`. Each instruction copies four columns.
  /// Each half of the tile along N selects its own weight matrix.
  template <class Storage>
  BITLANE_DEVICE void copy_async(Storage& storage, int stage_index, const WorkTileInfo& tile,
                                 int k_tile) const {
    const int lane_row = arch::lane_index() / 8;
    const int vector_index = arch::lane_index() % 8;
    const int k_byte_offset = k_tile * Stage::kTileK + vector_index * 16;
    std::uint32_t smem_address =
        cute::cast_smem_ptr_to_uint(storage.swizzled_operands[stage_index].b) +
        lane_row * arch::kSwizzleBytes + (vector_index ^ lane_row) * 16;
    BITLANE_NO_UNROLL
    for (int tile_column = 0; tile_column < Stage::kTileN; tile_column += Stage::kTileN / 2) {
      const int column = tile.get_column(tile_column) + lane_row;
      const std::int64_t matrix = tile.group * shape.parts + tile.get_part_index(tile_column);
      const char* source = data + (matrix * shape.n + column) * stride + k_byte_offset;
      const int remaining_columns = k_byte_offset < shape.k ? shape.n - column : 0;
      BITLANE_UNROLL
      for (int copy_offset = 0; copy_offset < Stage::kTileN / 2;
           copy_offset += 4, source += 4 * stride) {
        arch::cp_async_zfill(
            (smem_address ^ (copy_offset % 8 * 16)) + copy_offset * arch::kSwizzleBytes, source,
            copy_offset < remaining_columns);
      }
      smem_address += Stage::kTileN / 2 * arch::kSwizzleBytes;
    }
  }
};

/// Copies the weight tiles of a `MixedInputStage`, and zero-fills those outside the matrix.
template <class Stage>
struct Fp4CpAsyncLayout {
  using WeightTile = typename Stage::WeightTile;

  const WeightTile* weight_tiles;
  int weight_tiles_n;  ///< The number of weight tiles along N in one matrix.
  int weight_tiles_k;
  int parts;

  static Fp4CpAsyncLayout make(const Problem& problem) {
    const Shape& shape = problem.shape;
    return {static_cast<const WeightTile*>(problem.b.data), ceil_div(shape.n, WeightTile::kSize),
            ceil_div(shape.k, WeightTile::kSize), shape.parts};
  }

  /// Starts the copies of `k_tile` into stage `stage_index`. Each row of weight tiles is one
  /// contiguous byte range.
  template <class Storage>
  BITLANE_DEVICE void copy_async(Storage& storage, int stage_index, const WorkTileInfo& tile,
                                 int k_tile) const {
    constexpr int kTileRowBytes = Stage::kWeightTiles * sizeof(WeightTile);
    const int lane_offset = arch::lane_index() * 16;
    const int first_weight_tile = k_tile * Stage::kWeightTiles;
    const int valid_bytes = min(weight_tiles_k - first_weight_tile, Stage::kWeightTiles) *
                            static_cast<int>(sizeof(WeightTile));
    BITLANE_UNROLL
    for (int stage_row = 0; stage_row < Stage::kTileN / WeightTile::kSize; ++stage_row) {
      const int weight_tile_row =
          tile.get_column(stage_row * WeightTile::kSize) / WeightTile::kSize;
      const std::int64_t matrix =
          tile.group * parts + tile.get_part_index(stage_row * WeightTile::kSize);
      const auto* source =
          reinterpret_cast<const char*>(
              weight_tiles + (matrix * weight_tiles_n + weight_tile_row) * weight_tiles_k +
              first_weight_tile) +
          lane_offset;
      const std::uint32_t smem_address =
          cute::cast_smem_ptr_to_uint(
              storage.unswizzled_operands[stage_index].weight_tiles[stage_row]) +
          lane_offset;
      const int remaining_bytes = weight_tile_row < weight_tiles_n ? valid_bytes - lane_offset : 0;
      BITLANE_UNROLL
      for (int copy_offset = 0; copy_offset < kTileRowBytes; copy_offset += 16 * arch::kWarpSize) {
        if (copy_offset + lane_offset < kTileRowBytes)
          arch::cp_async_zfill(smem_address + copy_offset, source + copy_offset,
                               copy_offset < remaining_bytes);
      }
    }
  }
};

/// The `cp.async` counterpart of `TmaLoader`. `Layout` is `Fp8CpAsyncLayout` or `Fp4CpAsyncLayout`.
template <class Layout>
struct CpAsyncLoader {
  using Params = Layout;
  static constexpr int kArrivals = arch::kWarpSize;

  struct SharedStorage {
    BITLANE_DEVICE void init() {}
  };

  static Params make_params(const Problem& problem, const LaunchConfig& /*launch_config*/) {
    return Layout::make(problem);
  }

  BITLANE_DEVICE static bool loads_operand_a(const Params& /*layout*/) { return false; }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void run(const Params& layout, Storage& storage,
                                 ForEachTile for_each_tile) {
    arch::PipelineState pipeline_state(storage.stage_pipeline);
    for_each_tile([&](const WorkTileInfo& queued_tile) {
      const WorkTileInfo tile = queued_tile;
      BITLANE_NO_UNROLL
      for (int k_tile = tile.k_tile_begin; k_tile < tile.k_tile_begin + tile.k_tile_count;
           ++k_tile) {
        pipeline_state.producer_acquire();
        layout.copy_async(storage, pipeline_state.stage_index(), tile, k_tile);
        pipeline_state.full_barrier().arrive_after_cp_async();
        pipeline_state.advance();
      }
    });
  }
};

}  // namespace bitlane::gemm::threadblock
