#pragma once

#include <cstdint>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/arch/fragment.cuh"
#include "bitlane/arch/shared_tile.cuh"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// The main loop for block FP8. It multiplies each k-tile, scales the result and adds it to an fp32
/// accumulator. The tensor cores accumulate with reduced precision, so their accumulator never
/// spans more than one scale block.
///
/// Each warpgroup computes a 64-row slice of every 128 rows of the MMA's A operand against its
/// whole B operand, one `Mma::FragmentC` at a time. The MMA's A operand is the GEMM's A, or with
/// `SwapAB` the GEMM's B, which allows a very small tile M. While one warpgroup scales its result,
/// the other keeps the tensor cores busy.
template <class Mma, class Stage, bool SwapAB>
class BlockwiseMainloop {
  static constexpr int kMmaExtentM = SwapAB ? Stage::kTileN : Stage::kTileM;
  static constexpr int kMmaExtentN = SwapAB ? Stage::kTileM : Stage::kTileN;
  static constexpr int kMmaTileStride = arch::kBlockwiseMmaTileStride;

 public:
  using Accumulator =
      arch::Fragment<kMmaExtentN, ceil_div(kMmaExtentM, kMmaTileStride), kMmaTileStride>;
  static constexpr int kPartitionsK = 1;
  static constexpr bool kAlternatesStages = false;
  static constexpr bool kMayBeIdle = !SwapAB;
  static constexpr int kWarps = kMmaExtentM / Accumulator::kMmaRows;
  static_assert((kWarps == 4 || kWarps == 8) && kMmaExtentN % Mma::FragmentC::kWidth == 0);

  struct Params {};
  static Params make_params(const Problem& /*problem*/) { return {}; }

  /// Masking `warp` tells the compiler its range, which saves a register.
  BITLANE_DEVICE BlockwiseMainloop(const Params& /*params*/, int warp)
      : warp_mma_row_(Accumulator::first_mma_row(warp & (kWarps - 1))),
        warpgroup_mma_row_(warp / 4 * 64),
        first_row_(arch::make_opaque(SwapAB ? Accumulator::mma_column(0)
                                            : warp_mma_row_ + Accumulator::mma_row(0))) {}

  /// Returns whether the row mask of `tile` selects any of this warpgroup's 64 rows.
  [[nodiscard]] BITLANE_DEVICE bool is_needed(const WorkTileInfo& tile) const {
    return (tile.get_row_mask_bits(warpgroup_mma_row_) |
            tile.get_row_mask_bits(warpgroup_mma_row_ + 32)) != 0;
  }

  template <class Storage, class State>
  BITLANE_DEVICE void run(const WorkTileInfo& /*tile*/, int k_tile_count, Storage& storage,
                          State& stage, Accumulator& accum) const {
    Operands operands;
    const auto fetch_stage = [&] {
      stage.consumer_wait();
      fetch_operands(storage.swizzled_operands[stage.stage_index()],
                     storage.unswizzled_operands[stage.stage_index()], operands);
    };
    fetch_stage();
    BITLANE_NO_UNROLL
    do {
      arch::Barrier& empty_barrier = stage.empty_barrier();
      stage.advance();
      const auto fetch_next = [&] {
        if (--k_tile_count > 0) fetch_stage();
      };
      multiply_k_tile(operands, accum, fetch_next, [&] { empty_barrier.arrive(); });
    } while (k_tile_count > 0);
  }

 private:
  /// The shared-memory tile addresses and the scales that a thread fetches from a pipeline stage
  /// before it issues the MMAs.
  struct Operands {
    arch::SharedTile operand_a;
    arch::SharedTile operand_b;
    float row_scales[SwapAB ? kMmaExtentN / 4 : 2];
    float column_scales[SwapAB ? Accumulator::kMmaTilesM : Stage::kColumnScales];
  };

  BITLANE_DEVICE void fetch_operands(const typename Stage::SwizzledOperands& codes,
                                     const typename Stage::UnswizzledOperands& scales,
                                     Operands& operands) const {
    operands.operand_a = arch::SharedTile(SwapAB ? codes.b : codes.a)
                             .from_row(Mma::kAsynchronous ? warpgroup_mma_row_ : warp_mma_row_);
    operands.operand_b = arch::SharedTile(SwapAB ? codes.a : codes.b);
    BITLANE_UNROLL
    for (int index = 0; index < Accumulator::kSize; ++index) {
      const int row = SwapAB ? Accumulator::get_mma_n(index) * 8 + index % 2 : index / 2 % 2 * 8;
      const int column =
          SwapAB ? warp_mma_row_ + index / Accumulator::kMmaTileSize * kMmaTileStride : index * 2;
      operands.row_scales[get_row_scale_index(index)] = scales.a[first_row_ + row];
      operands.column_scales[get_column_scale_index(index)] =
          scales.b[column / Stage::kScaleColumns] * Mma::kRescaleFactor;
    }
  }

  /// Multiplies one k-tile and adds the scaled result to `accum`. Calls `fetch_next`, which may
  /// overwrite `operands`, while the last MMA is in flight, or at the end if `Mma` is synchronous.
  /// Calls `release_stage` as soon as the last MMA has completed.
  template <class FetchNext, class ReleaseStage>
  BITLANE_DEVICE void multiply_k_tile(const Operands& operands, Accumulator& accum,
                                      FetchNext fetch_next, ReleaseStage release_stage) const {
    constexpr int kSize = Mma::FragmentC::kSize;
    BITLANE_UNROLL
    for (int first_index = 0; first_index < Accumulator::kSize; first_index += kSize) {
      typename Mma::FragmentC partial_accum;
      Mma::start(
          operands.operand_a.from_row(first_index / Accumulator::kMmaTileSize * kMmaTileStride),
          operands.operand_b.from_row(first_index % Accumulator::kMmaTileSize * 2), partial_accum);
      float combined_scales[kSize];  // The compiler keeps only the few distinct values.
      BITLANE_UNROLL
      for (int index = 0; index < kSize; ++index) {
        combined_scales[index] =
            operands.row_scales[get_row_scale_index(first_index + index)] *
            operands.column_scales[get_column_scale_index(first_index + index)];
      }
      const bool is_last = first_index + kSize == Accumulator::kSize;
      if (is_last && Mma::kAsynchronous) fetch_next();
      Mma::finish(partial_accum);
      if (is_last) release_stage();
      BITLANE_UNROLL
      for (int index = 0; index < kSize; ++index) {
        accum.values[first_index + index] += combined_scales[index] * partial_accum.values[index];
      }
    }
    if (!Mma::kAsynchronous) fetch_next();
  }

  BITLANE_DEVICE static constexpr int get_row_scale_index(int index) {
    return SwapAB ? Accumulator::get_mma_n(index) * 2 + index % 2 : index / 2 % 2;
  }
  BITLANE_DEVICE static constexpr int get_column_scale_index(int index) {
    return SwapAB ? index / Accumulator::kMmaTileSize : index * 2 / Stage::kScaleColumns;
  }

  int warp_mma_row_;
  int warpgroup_mma_row_;
  int first_row_;  ///< The tile row of this thread's first accumulator element
};

}  // namespace bitlane::gemm::threadblock
