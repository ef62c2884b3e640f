#pragma once

#include <cutlass/fast_math.h>

#include <climits>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "bitlane/arch/warp.cuh"
#include "bitlane/moe/params.h"

namespace bitlane::moe_layer {

/// Maps an expanded row to its local expert index, or to `params.experts` if it is not local.
template <class Id>
struct LocalExpertMap {
  const SortParams& params;
  const cutlass::FastDivmod& top_k;

  [[nodiscard]] BITLANE_DEVICE int to_local_expert(Id id) const {
    using Unsigned = std::make_unsigned_t<Id>;
    const Unsigned expert = static_cast<Unsigned>(id) - static_cast<Unsigned>(params.first_expert);
    return static_cast<int>(min(expert, static_cast<Unsigned>(params.experts)));
  }

  BITLANE_DEVICE int operator[](int expanded_row) const {
    const int token = top_k.div(expanded_row);
    return to_local_expert(*params.ids.at<Id>(token, expanded_row - token * top_k.divisor));
  }
};

/// Sorts the expanded rows by expert, with no synchronization between experts. For each expert,
/// `Warps` warps read all ids. The number of ids below the expert is its first sorted row, and its
/// own rows follow in thread order, which is deterministic. The expert index `params.experts`
/// represents all non-local experts.
template <int Warps, class Id>
class ExpertSort {
 public:
  /// If `Warps` is greater than 1, the warps of `expert` must form a whole CTA.
  BITLANE_DEVICE ExpertSort(const LocalExpertMap<Id>& experts, int expert)
      : experts_(experts),
        params_(experts.params),
        expert_(expert),
        expanded_row_count_(params_.tokens * params_.top_k) {}

  BITLANE_DEVICE void run() const {
    int lower_count = 0;
    int inclusive_count = 0;
    std::uint32_t batch_mask = 0;  // Bit `batch % 32` is set if the batch contains `expert_`
    BITLANE_NO_UNROLL
    for (int batch = 0; batch * kBatchRows < expanded_row_count_; ++batch) {
      const int previous_match_count = inclusive_count - lower_count;
      for_each_expanded_row(batch, [&](int /*expanded_row*/, int expert) {
        lower_count += expert < expert_ ? 1 : 0;
        inclusive_count += expert <= expert_ ? 1 : 0;
      });
      if (inclusive_count - lower_count > previous_match_count) batch_mask |= 1U << (batch % 32);
    }

    const int row = compute_first_row(lower_count, inclusive_count - lower_count);
    if (expert_ < params_.experts && get_thread_index() == kThreads - 1) {
      params_.routing.offsets[expert_] = row + inclusive_count - lower_count;
    }
    assign_sorted_rows(batch_mask, row);
  }

 private:
  static constexpr int kThreads = Warps * arch::kWarpSize;
  static constexpr int kLoadsInFlight = 8;
  static constexpr int kBatchRows = kLoadsInFlight * kThreads;

  BITLANE_DEVICE static int get_thread_index() { return static_cast<int>(threadIdx.x % kThreads); }

  /// Assigns consecutive sorted rows, starting at `row`, to this thread's expanded rows of
  /// `expert_`. Visits only the batches in `batch_mask`.
  BITLANE_DEVICE void assign_sorted_rows(std::uint32_t batch_mask, int row) const {
    const bool is_local = expert_ < params_.experts;
    const auto assign_row = [&](int expanded_row, int expert) {
      if (expert != expert_) return;
      params_.routing.rows[expanded_row] = is_local ? row : kNonLocalExpert;
      if (is_local) params_.routing.tokens[row++] = experts_.top_k.div(expanded_row);
    };
    for (; batch_mask != 0; batch_mask &= batch_mask - 1) {
      const int first = __ffs(static_cast<int>(batch_mask)) - 1;
      BITLANE_NO_UNROLL
      for (int batch = first; batch * kBatchRows < expanded_row_count_; batch += 32)
        for_each_expanded_row(batch, assign_row);
    }
  }

  /// Calls `visit(expanded_row, expert)` for each of this thread's expanded rows in `batch`.
  template <class Visitor>
  BITLANE_DEVICE void for_each_expanded_row(int batch, Visitor visit) const {
    const int first = batch * kBatchRows + get_thread_index();
    if (std::cmp_not_equal(params_.ids.stride, params_.top_k)) {
      BITLANE_NO_UNROLL
      for (int expanded_row = first; expanded_row < min(first + kBatchRows, expanded_row_count_);
           expanded_row += kThreads) {
        visit(expanded_row, experts_[expanded_row]);
      }
      return;
    }
    const Id* ids = params_.ids.at<Id>(0, first);
    const int remaining_count = expanded_row_count_ - first;
    Id loaded_ids[kLoadsInFlight];
    BITLANE_UNROLL
    for (int item = 0; item < kLoadsInFlight; ++item) {
      loaded_ids[item] = item * kThreads < remaining_count ? ids[item * kThreads] : 0;
    }
    BITLANE_UNROLL
    for (int item = 0; item < kLoadsInFlight; ++item) {
      visit(first + item * kThreads, item * kThreads < remaining_count
                                         ? experts_.to_local_expert(loaded_ids[item])
                                         : INT_MAX);
    }
  }

  /// Returns this thread's first sorted row. `lower_count` and `match_count` are the numbers of its
  /// expanded rows whose expert is less than, and equal to, `expert_`.
  [[nodiscard]] BITLANE_DEVICE static int compute_first_row(int lower_count, int match_count) {
    const int lane = arch::lane_index();
    const int inclusive_scan = arch::scan_lanes(match_count, [](int a, int b) { return a + b; });
    const int warp_lower_count = __reduce_add_sync(arch::kAllLanes, lower_count);
    if constexpr (Warps == 1) {
      return warp_lower_count + inclusive_scan - match_count;
    } else {
      __shared__ int2 counts[Warps];
      const int warp = arch::warp_index();
      if (lane == arch::kWarpSize - 1) counts[warp] = {warp_lower_count, inclusive_scan};
      __syncthreads();
      const int2 other = lane < Warps ? counts[lane] : int2{};
      return __reduce_add_sync(arch::kAllLanes, other.x + (lane < warp ? other.y : 0)) +
             inclusive_scan - match_count;
    }
  }

  LocalExpertMap<Id> experts_;
  const SortParams& params_;
  int expert_;
  int expanded_row_count_;
};

}  // namespace bitlane::moe_layer
