#pragma once

#include "bitlane/arch/barrier.cuh"

namespace bitlane::gemm::threadblock {

/// Adds the accumulators of a CTA's `PartitionsK` sliced-K partitions, each of `Warps` warps, into
/// those of partition 0, in a fixed order.
template <class Accumulator, int Warps, int PartitionsK>
struct SlicedKReduction {
  struct SharedStorage {
    float values[PartitionsK - 1][Warps][Accumulator::kSize][arch::kWarpSize];
  };

  BITLANE_DEVICE static void reduce(SharedStorage& storage, int warp, Accumulator& accum) {
    constexpr int kThreads = PartitionsK * Warps * arch::kWarpSize;
    const int lane = arch::lane_index();
    arch::sync_threads(arch::NamedBarrier::kPartitionsK, kThreads);
    if (warp >= Warps) {
      BITLANE_UNROLL
      for (int index = 0; index < Accumulator::kSize; ++index) {
        storage.values[warp / Warps - 1][warp % Warps][index][lane] = accum.values[index];
      }
    }
    arch::sync_threads(arch::NamedBarrier::kPartitionsK, kThreads);
    if (warp >= Warps) return;
    BITLANE_UNROLL
    for (const auto& partial_sums : storage.values) {
      BITLANE_UNROLL
      for (int index = 0; index < Accumulator::kSize; ++index) {
        accum.values[index] += partial_sums[warp][index][lane];
      }
    }
  }
};

template <class Accumulator, int Warps>
struct SlicedKReduction<Accumulator, Warps, 1> {
  struct SharedStorage {};

  BITLANE_DEVICE static void reduce(SharedStorage& /*storage*/, int /*warp*/,
                                    Accumulator& /*accum*/) {}
};

}  // namespace bitlane::gemm::threadblock
