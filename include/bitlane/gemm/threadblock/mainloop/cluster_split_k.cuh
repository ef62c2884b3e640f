// A reduction runs between the main loop and the epilogue. Each warp calls it independently:
//
//   void prepare()       Called before a tile's main loop.
//   void reduce(accum)   Called after it. `accum` then holds the complete sums of the rows that
//                        the tile's row mask selects.
#pragma once

#include <algorithm>
#include <cstdint>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/core/integers.h"

namespace bitlane::gemm::threadblock {

/// The no-op reduction, for CTAs that accumulate over all of K.
struct NoReduction {
  struct SharedStorage {
    BITLANE_DEVICE void init(int /*split_count*/) {}
  };

  BITLANE_DEVICE NoReduction(SharedStorage& /*storage*/, int /*warp*/, int /*split_count*/) {}
  BITLANE_DEVICE void prepare() {}
  template <class Accumulator>
  BITLANE_DEVICE void reduce(Accumulator& /*accum*/) {}
};

/// Reduces split-K partial sums across a cluster, through distributed shared memory and in a fixed
/// order. It requires swapped operands. The CTA of rank `mma_n % split_count` owns the 8 output
/// rows of MMA tile `mma_n`, and the other CTAs send it their partial sums. Every remote access
/// targets a CTA that is waiting for it, so the CTAs may exit in any order.
template <class Accumulator, int Warps, int MaxSplits>
class ClusterSplitKReduction {
  static constexpr int kMmaTilesN = Accumulator::kWidth / 8;

  static constexpr int kMaxEntries = [] {
    int max_entries = 0;
    for (int split_count = 2; split_count <= MaxSplits; ++split_count) {
      max_entries = std::max(max_entries, ceil_div(kMmaTilesN, split_count) * (split_count - 1));
    }
    return max_entries;
  }();

  using BufferEntry = float4[Accumulator::kMmaTilesM][arch::kWarpSize];

 public:
  struct SharedStorage {
    BufferEntry reduction_buffer[Warps][kMaxEntries];
    arch::Barrier empty_barrier[Warps];  ///< Signals that all other owners' buffers are free
    arch::Barrier full_barrier[Warps];   ///< Signals that this CTA's buffer is full

    BITLANE_DEVICE void init(int split_count) {
      for (arch::Barrier& barrier : empty_barrier)
        barrier.init(max(count_other_owners(split_count), 1));
      for (arch::Barrier& barrier : full_barrier) barrier.init(1);
    }
  };

  BITLANE_DEVICE ClusterSplitKReduction(SharedStorage& storage, int warp, int split_count)
      : storage_(storage),
        warp_(warp),
        split_count_(split_count),
        rank_(static_cast<int>(blockIdx.x) % split_count),
        expected_bytes_(ceil_div(max(kMmaTilesN - rank_, 0), split_count) * (split_count - 1) *
                        sizeof(BufferEntry)),
        is_sender_(count_other_owners(split_count) > 0) {}

  BITLANE_DEVICE void prepare() {
    if (expected_bytes_ == 0) return;
    __syncwarp();
    const int lane = arch::lane_index();
    if (lane == rank_) {
      storage_.full_barrier[warp_].arrive_and_expect_tx(expected_bytes_);
    } else if (lane < split_count_) {
      storage_.empty_barrier[warp_].arrive_remote(lane);
    }
    __syncwarp();
  }

  BITLANE_DEVICE void reduce(Accumulator& accum) {
    if (is_sender_) {
      storage_.empty_barrier[warp_].wait(phase_);
      for_each_mma_tile(accum, [&](int owner, int first_entry, int mma_m, const float* values) {
        if (owner == rank_) return;
        arch::store_async_cluster(
            owner, &get_buffer_element(first_entry + rank_ - (rank_ > owner ? 1 : 0), mma_m),
            storage_.full_barrier[warp_], {values[0], values[1], values[2], values[3]});
      });
    }
    if (expected_bytes_ > 0) {
      storage_.full_barrier[warp_].wait(phase_);
      for_each_mma_tile(accum, [&](int owner, int first_entry, int mma_m, float* values) {
        if (owner != rank_) return;
        BITLANE_UNROLL
        for (int sender = 0; sender < MaxSplits - 1; ++sender) {
          if (sender == 0 || sender < split_count_ - 1)
            add_partial_sums(get_buffer_element(first_entry + sender, mma_m), values);
        }
      });
    }
    phase_ ^= 1;
  }

 private:
  BITLANE_DEVICE static int count_other_owners(int split_count) {
    return min(split_count, kMmaTilesN) -
           (static_cast<int>(blockIdx.x) % split_count < kMmaTilesN ? 1 : 0);
  }

  BITLANE_DEVICE static void add_partial_sums(float4 received, float* values) {
    values[0] += received.x;
    values[1] += received.y;
    values[2] += received.z;
    values[3] += received.w;
  }

  BITLANE_DEVICE float4& get_buffer_element(int entry_index, int mma_m) {
    return storage_.reduction_buffer[warp_][entry_index][mma_m][arch::lane_index()];
  }

  /// Calls `visit(owner, first_entry, mma_m, values)` for each MMA tile of `accum`. `owner` is the
  /// rank of the owning CTA, `first_entry` is the tile's first index in that CTA's
  /// `reduction_buffer`, and `values` points to this thread's four elements.
  template <class Visit>
  BITLANE_DEVICE void for_each_mma_tile(Accumulator& accum, Visit visit) const {
    int owner = 0;
    int first_entry = 0;
    BITLANE_UNROLL
    for (int mma_n = 0; mma_n < kMmaTilesN; ++mma_n) {
      BITLANE_UNROLL
      for (int mma_m = 0; mma_m < Accumulator::kMmaTilesM; ++mma_m) {
        visit(owner, first_entry, mma_m,
              accum.values + mma_m * Accumulator::kMmaTileSize + mma_n * 4);
      }
      if (++owner == split_count_) {
        owner = 0;
        first_entry += split_count_ - 1;
      }
    }
  }

  SharedStorage& storage_;
  int warp_;
  int split_count_;
  int rank_;
  int expected_bytes_;  ///< The bytes that this warp receives from the other CTAs for each tile
  bool is_sender_;
  std::uint32_t phase_ = 0;
};

}  // namespace bitlane::gemm::threadblock
