#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "bitlane/arch/pipeline.cuh"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"
#include "bitlane/producers/sources.h"

namespace bitlane::gemm::threadblock {

/// Decodes 4-bit activations into the 16-bit operand A of a stage. It accepts every layout and
/// alignment that the producer operators write. Two warps handle alternate k-tiles, and each has
/// the loads of its next k-tile in flight while it decodes. Rows past `tile.row_count` keep stale
/// data, which affects only the results of those rows.
template <class Element, class Stage, int Stages>
class RowDecoder {
 public:
  static constexpr int kWarps = 2;
  static constexpr int kArrivals = arch::kWarpSize;

  BITLANE_DEVICE RowDecoder(const producers::Fp4Source& source, int k,
                            typename Stage::SwizzledOperands* stages,
                            arch::Pipeline<Stages>& pipeline, int warp_rank)
      : source_{source.codes, source.scales, nullptr, source.table, false},
        k_(k),
        stages_(stages),
        pipeline_state_(pipeline),
        k_tile_offset_(warp_rank) {
    static_assert(Stages % kWarps == 0);
    pipeline_state_.advance(warp_rank);
  }

  BITLANE_DEVICE void load(const WorkTileInfo& queued_tile) {
    const WorkTileInfo tile = queued_tile;
    const int k_tile_end = tile.k_tile_begin + tile.k_tile_count;
    int k_tile = tile.k_tile_begin + k_tile_offset_;
    ChunkRegisters next_chunks = read_chunks(tile, k_tile, k_tile_end);
    BITLANE_NO_UNROLL
    for (; k_tile < k_tile_end; k_tile += kWarps) {
      const ChunkRegisters chunks = next_chunks;
      next_chunks = read_chunks(tile, k_tile + kWarps, k_tile_end);
      pipeline_state_.producer_acquire();
      write_chunks(tile, chunks);
      cute::tma_store_fence();
      pipeline_state_.full_barrier().arrive();
      pipeline_state_.advance(kWarps);
    }
    k_tile_offset_ = k_tile - k_tile_end;
  }

 private:
  static constexpr int kChunksPerRow = Stage::kTileK / producers::kChunkSize;
  static constexpr int kRowsPerIteration = arch::kWarpSize / kChunksPerRow;
  static constexpr int kIterations = Stage::kTileM / kRowsPerIteration;

  struct ChunkRegisters {
    formats::Fp4Block blocks[kIterations];
  };

  BITLANE_DEVICE static int get_tile_row(int iteration) {
    return iteration * kRowsPerIteration + arch::lane_index() / kChunksPerRow;
  }

  /// Loads this lane's chunks of `k_tile`. Chunks past the end of K are zero, as are the weights
  /// there.
  [[nodiscard]] BITLANE_DEVICE ChunkRegisters read_chunks(const WorkTileInfo& tile, int k_tile,
                                                          int k_tile_end) const {
    const int chunk = k_tile * kChunksPerRow + arch::lane_index() % kChunksPerRow;
    const std::uint32_t column = chunk * producers::kChunkSize;
    ChunkRegisters chunks{};
    BITLANE_UNROLL
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      if (k_tile < k_tile_end && column < k_ && get_tile_row(iteration) < tile.row_count) {
        const std::uint32_t row = tile.first_row + get_tile_row(iteration);
        chunks.blocks[iteration] = source_.load({row, column}).block;
      }
    }
    return chunks;
  }

  BITLANE_DEVICE void write_chunks(const WorkTileInfo& tile, const ChunkRegisters& chunks) const {
    const int chunk = arch::lane_index() % kChunksPerRow;
    BITLANE_UNROLL
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      if (iteration * kRowsPerIteration >= tile.row_count) return;
      const auto values = source_.template decode_block<Element>(chunks.blocks[iteration]);
      const int row = get_tile_row(iteration);
      auto& row_vectors = stages_[pipeline_state_.stage_index()].units[chunk / 4][row];
      BITLANE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto* pairs = values.pairs + 4 * half;
        row_vectors[(chunk % 4 * 2 + half) ^ (row % 8)] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  producers::Fp4Source source_;
  std::uint32_t k_;
  typename Stage::SwizzledOperands* stages_;
  arch::PipelineState<Stages> pipeline_state_;
  /// The offset, in k-tiles, of this warp's first k-tile in the next work tile.
  int k_tile_offset_;
};

}  // namespace bitlane::gemm::threadblock
