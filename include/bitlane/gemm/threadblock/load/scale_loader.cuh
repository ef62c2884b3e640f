#pragma once

#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/pipeline.cuh"
#include "bitlane/core/integers.h"
#include "bitlane/formats/fp8_block.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/load/row_partition.cuh"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// Loads the scales of both operands with two warps, in whatever strides they have.
///
/// A stage needs one column of A's row-major scales, which costs one memory sector per row. So each
/// lane group of `RowPartition` reads `kBatchKTiles` k-tiles at once, one per lane, and keeps the
/// scales in registers. When a stage becomes empty, the lanes that hold its k-tile write them to
/// it.
template <class Stage, int Stages>
class ScaleLoader {
  using Partition = RowPartition<Stage::kTileM>;

 public:
  static constexpr int kArrivals = Partition::kLaneGroups;

  struct Params {
    ScaleMatrix a;
    ScaleMatrix b;
    int blocks_per_part;
  };

  static Params make_params(const Problem& problem) {
    return {problem.a_scale, problem.b_scale, ceil_div(problem.shape.n, formats::Fp8Block::kSize)};
  }

  BITLANE_DEVICE ScaleLoader(const Params& params, typename Stage::UnswizzledOperands* scales,
                             arch::Pipeline<Stages>& pipeline, int warp_rank)
      : params_(params), scales_(scales), pipeline_state_(pipeline), partition_{warp_rank} {}

  /// Prefetches the weight scales of the first k-tiles of `tile` to the L2.
  BITLANE_DEVICE static void prefetch_weights_to_l2(const Params& params,
                                                    const WorkTileInfo& tile) {
    const int lane = arch::lane_index();
    const int k_tile = tile.k_tile_begin + min(lane / 2 * kBatchKTiles, tile.k_tile_count - 1);
    arch::prefetch_to_l2(
        get_column_scale_address(params, tile, lane % 2 * (Stage::kTileN - 1), k_tile));
  }

  /// Loads the scales of a `tile` whose rows are consecutive in `a`.
  BITLANE_DEVICE void load(const WorkTileInfo& tile) {
    const auto read_row_scales = [&](const float* scales, RowScales& row_scales) {
      const std::int64_t stride = params_.a.row_stride;
      const int remaining_rows = arch::make_opaque(tile.row_count - partition_.get_first_row());
      scales += (tile.first_row + partition_.get_first_row()) * stride;
      BITLANE_UNROLL
      for (int index = 0; index < Partition::kRowsPerLaneGroup; ++index) {
        row_scales[index] = Partition::get_row_offset(index) < remaining_rows ? *scales : 0.0F;
        scales +=
            (Partition::get_row_offset(index + 1) - Partition::get_row_offset(index)) * stride;
      }
    };
    load_stages(tile, read_row_scales, [](int, int, arch::Barrier&) {});
  }

  /// Loads the scales of the rows that `gatherer`, a `RowGatherer`, selects. It calls
  /// `on_stage_acquired(stage_index, k_tile, full_barrier)` after it acquires each empty stage.
  template <class Gatherer, class OnStageAcquired>
  BITLANE_DEVICE void load(const WorkTileInfo& tile, const Gatherer& gatherer,
                           OnStageAcquired on_stage_acquired) {
    const auto read_row_scales = [&](const float* scales, RowScales& row_scales) {
      // The opaque stride prevents the compiler from keeping all row offsets live across batches.
      const Rows matrix{const_cast<float*>(scales),
                        static_cast<std::uint32_t>(arch::make_opaque(params_.a.row_stride))};
      BITLANE_UNROLL
      for (int index = 0; index < Partition::kRowsPerLaneGroup; ++index) {
        row_scales[index] = *matrix.at<float>(gatherer.get_source_row(index), 0);
      }
    };
    load_stages(tile, read_row_scales, on_stage_acquired);
  }

 private:
  static constexpr int kBatchKTiles = Partition::kGroupLanes;
  static_assert(Stage::kColumnScales <= Partition::kLaneGroups);

  using RowScales = float[Partition::kRowsPerLaneGroup];

  /// Returns the address of the weight scale for column `tile_column` of `tile` at `k_tile`.
  BITLANE_DEVICE static const float* get_column_scale_address(const Params& params,
                                                              const WorkTileInfo& tile,
                                                              int tile_column, int k_tile) {
    const int block =
        min(tile.get_column(tile_column) / formats::Fp8Block::kSize, params.blocks_per_part - 1);
    return params.b.data + tile.group * params.b.group_stride +
           (tile.get_part_index(tile_column) * params.blocks_per_part + block) *
               params.b.row_stride +
           k_tile * params.b.k_tile_stride;
  }

  template <class ReadRowScales, class OnStageAcquired>
  BITLANE_DEVICE void load_stages(const WorkTileInfo& tile, ReadRowScales read_row_scales,
                                  OnStageAcquired on_stage_acquired) {
    const int k_tile_end = tile.k_tile_begin + tile.k_tile_count;
    for (int batch_begin = tile.k_tile_begin; batch_begin < k_tile_end;
         batch_begin += kBatchKTiles) {
      // Lanes past `k_tile_end` repeat the last k-tile, which keeps their reads in bounds.
      const int lane_k_tile = min(batch_begin + Partition::get_lane_in_group(), k_tile_end - 1);
      const float column_scale = *get_column_scale_address(
          params_, tile, partition_.get_lane_group() % Stage::kColumnScales * Stage::kScaleColumns,
          lane_k_tile);
      const ScaleMatrix& a = params_.a;
      RowScales row_scales;
      read_row_scales(a.data + tile.group * a.group_stride + lane_k_tile * a.k_tile_stride,
                      row_scales);
      BITLANE_NO_UNROLL
      for (int k_tile = batch_begin; k_tile < min(batch_begin + kBatchKTiles, k_tile_end);
           ++k_tile) {
        pipeline_state_.producer_acquire();
        on_stage_acquired(pipeline_state_.stage_index(), k_tile, pipeline_state_.full_barrier());
        if (k_tile == batch_begin + Partition::get_lane_in_group()) {
          write_scales(row_scales, column_scale, scales_[pipeline_state_.stage_index()]);
          pipeline_state_.full_barrier().arrive();
        }
        __syncwarp();
        pipeline_state_.advance();
      }
    }
  }

  BITLANE_DEVICE void write_scales(const RowScales& row_scales, float column_scale,
                                   typename Stage::UnswizzledOperands& stage) const {
    struct alignas(Partition::kContiguousRows * sizeof(float)) FloatVector {
      float values[Partition::kContiguousRows];
    };
    BITLANE_UNROLL
    for (int first_index = 0; first_index < Partition::kRowsPerLaneGroup;
         first_index += Partition::kContiguousRows) {
      FloatVector vector;
      BITLANE_UNROLL
      for (int index = 0; index < Partition::kContiguousRows; ++index)
        vector.values[index] = row_scales[first_index + index];
      *reinterpret_cast<FloatVector*>(stage.a + partition_.get_first_row() +
                                      Partition::get_row_offset(first_index)) = vector;
    }
    if (partition_.get_lane_group() < Stage::kColumnScales)
      stage.b[partition_.get_lane_group()] = column_scale;
  }

  const Params& params_;
  typename Stage::UnswizzledOperands* scales_;
  arch::PipelineState<Stages> pipeline_state_;
  Partition partition_;
};

}  // namespace bitlane::gemm::threadblock
