#pragma once

#include <cstdint>
#include <numeric>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/thread/epilogue_op.cuh"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// The generic epilogue, which uses the GEMM result as a producer's source. The accumulators pass
/// through shared memory, `kPassRows` rows at a time, and are read back as chunks for the
/// producers' activations and sinks.
template <class Accumulator, int Warps, bool SwapAB, int MaxPassRows>
class SmemEpilogue {
  static constexpr int kThreads = Warps * arch::kWarpSize;
  static constexpr int kRows = SwapAB ? Accumulator::kWidth : Warps * Accumulator::kMmaRows;
  static constexpr int kColumns = SwapAB ? Warps * Accumulator::kMmaRows : Accumulator::kWidth;
  static constexpr int kPassRows = std::gcd(kRows, MaxPassRows);
  static constexpr int kChunksPerRow = kColumns / producers::kChunkSize;

 public:
  using Params = thread::EpilogueOp;

  struct SharedStorage {
    alignas(16) float values[kPassRows][kColumns];

    /// Returns the address of column `column_base + column_offset` of `row`. The layout is swizzled
    /// in units of four floats, so that neither fragment writes nor chunk reads have bank
    /// conflicts. The two terms must have no set bits in common. Passing them separately leaves few
    /// distinct addresses to compute.
    BITLANE_DEVICE float* at(int row, int column_base, int column_offset) {
      const int swizzle_xor = (SwapAB ? row & 6 : row % 4 * 2) * 4;
      return &values[row][column_base & ~31] +
             (((column_base & 31) ^ (column_base >> 3 & 12)) ^ (column_offset ^ swizzle_xor));
    }
  };

  static Params make_params(const Problem& problem) { return Params::make(problem); }

  BITLANE_DEVICE SmemEpilogue(const Params& epilogue_op, SharedStorage& storage, int warp)
      : epilogue_op_(epilogue_op), storage_(storage), warp_(warp) {}

  BITLANE_DEVICE void store(const WorkTileInfo& tile, const Accumulator& accum) const {
    const float global_scale = epilogue_op_.output.global_scale.load();
    BITLANE_NO_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += kPassRows) {
      const std::uint32_t row_mask = tile.get_row_mask_bits(first_row) & (~0U >> (32 - kPassRows));
      if (row_mask == 0) continue;
      arch::sync_threads(arch::NamedBarrier::kEpilogue, kThreads);
      write_accumulators(accum, first_row);
      arch::sync_threads(arch::NamedBarrier::kEpilogue, kThreads);
      apply_epilogue_op(tile, first_row, row_mask, global_scale);
    }
  }

  BITLANE_DEVICE void finish() const {
    epilogue_op_.output.write_metadata_strided(blockIdx.x * kThreads + get_thread_index(),
                                               gridDim.x * kThreads);
  }

 private:
  [[nodiscard]] BITLANE_DEVICE int get_thread_index() const {
    return warp_ * arch::kWarpSize + arch::get_opaque_lane_index();
  }

  BITLANE_DEVICE void write_accumulators(const Accumulator& accum, int first_row) const {
    const int first_mma_row = Accumulator::first_mma_row(warp_);
    const int lane = arch::get_opaque_lane_index();
    if constexpr (SwapAB) {
      BITLANE_UNROLL
      for (int pass_row = 0; pass_row < kRows; pass_row += kPassRows) {
        if (pass_row != first_row) continue;
        BITLANE_UNROLL
        for (int index = 0; index < Accumulator::kSize; ++index) {
          if (Accumulator::get_mma_n(index) * 8 / kPassRows != pass_row / kPassRows) continue;
          *storage_.at(Accumulator::mma_column(index, lane) - pass_row,
                       first_mma_row + Accumulator::get_row_group_offset(index),
                       Accumulator::mma_row(0, lane)) = accum.values[index];
        }
      }
    } else if (first_mma_row / kPassRows == first_row / kPassRows) {
      BITLANE_UNROLL
      for (int index = 0; index < Accumulator::kSize; index += 2) {
        float* pair =
            storage_.at(first_mma_row % kPassRows + Accumulator::mma_row(index, lane),
                        Accumulator::get_mma_n(index) * 8, Accumulator::mma_column(0, lane));
        *reinterpret_cast<float2*>(pair) = {accum.values[index], accum.values[index + 1]};
      }
    }
  }

  [[nodiscard]] BITLANE_DEVICE producers::Chunk read_chunk(int row, int tile_column) const {
    producers::Chunk chunk;
    BITLANE_UNROLL
    for (int index = 0; index < producers::kChunkSize; index += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(storage_.at(row, tile_column, index));
      chunk[index] = quad.x;
      chunk[index + 1] = quad.y;
      chunk[index + 2] = quad.z;
      chunk[index + 3] = quad.w;
    }
    return chunk;
  }

  /// Sinks must be called by whole warps. Every tile configuration that supports a given problem
  /// has a multiple of the warp size of chunks in a pass.
  BITLANE_DEVICE void apply_epilogue_op(const WorkTileInfo& tile, int first_row,
                                        std::uint32_t row_mask, float global_scale) const {
    const int part_count = epilogue_op_.gated ? 2 : 1;
    BITLANE_NO_UNROLL
    for (int item = get_thread_index(); item * part_count < kPassRows * kChunksPerRow;
         item += kThreads) {
      const int row = item * part_count / kChunksPerRow;
      const int tile_column =
          (item * part_count % kChunksPerRow >> (part_count - 1)) * producers::kChunkSize;
      const bool predicate = ((row_mask >> row) & 1) != 0;
      if (!__any_sync(arch::kAllLanes, predicate)) continue;
      const thread::ChunkCoord coord{tile.group, tile.part, tile.first_row + first_row + row,
                                     tile.first_column + tile_column};
      epilogue_op_.store(coord, predicate, global_scale, [&](int part) {
        return read_chunk(row, tile_column + part * kColumns / 2);
      });
    }
  }

  const Params& epilogue_op_;
  SharedStorage& storage_;
  int warp_;
};

}  // namespace bitlane::gemm::threadblock
