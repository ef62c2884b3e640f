// Reads and interprets the entries of a `GroupTable`.
#pragma once

#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/warp.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// Reads a `GroupTable`. A read can precede the PDL wait, so all reads bypass the L1, where they
/// could leave or hit stale cache lines.
struct GroupTableReader {
  GroupTable table;

  /// Prefetches `entry` to the L2 and performs the PDL wait, unless the table has no PDL
  /// dependency. Call it before the first read, with an entry that will be read.
  BITLANE_DEVICE void wait_until_ready(int entry) const {
    if (table.dependency == PdlDependency::kNone) return;
    arch::prefetch_to_l2(table.entries + entry);
    arch::pdl_wait();
  }

  BITLANE_DEVICE int operator[](int entry) const { return __ldcg(table.entries + entry); }
};

/// Returns the group of a row whose table entry is `index`. The index -1 is `kZeroRow`, and any
/// other index outside [0, shape.groups) becomes `kNanRow`.
BITLANE_DEVICE int decode_group_index(int index, const Shape& shape) {
  return index >= kZeroRow && index < shape.groups ? index : kNanRow;
}

/// Iterates over the groups in windows of 32, and gives each lane of a warp the row range of one
/// group (see `GroupedLayout`). Offsets are clamped to [previous offset, shape.m], and counts to
/// [0, shape.m / shape.groups]. The rows past the last offset form one additional group.
class RangeWindow {
 public:
  BITLANE_DEVICE RangeWindow(const Shape& shape, const GroupTable& table)
      : shape_(shape), entries_{table}, end_row_(shape.first_row) {
    // Each lane prefetches one 128-byte cache line.
    if (table.entries != nullptr)
      entries_.wait_until_ready(min(arch::lane_index() * 32, shape.groups - 1));
  }

  /// Advances to the next window of 32 groups. Returns false if there is none.
  BITLANE_DEVICE bool advance() {
    if (first_group_ + arch::kWarpSize > shape_.groups) return false;
    read_window();
    return true;
  }

  [[nodiscard]] BITLANE_DEVICE int first_group() const { return first_group_; }
  [[nodiscard]] BITLANE_DEVICE int begin_row() const { return begin_row_; }
  [[nodiscard]] BITLANE_DEVICE int end_row() const { return end_row_; }

 private:
  static constexpr int kBatchWindows = 4;

  /// Returns this lane's entry in the next window. The loads of `kBatchWindows` windows are in
  /// flight together.
  BITLANE_DEVICE int read_next_entry() {
    first_group_ += arch::kWarpSize;
    const GroupedLayout kind = entries_.table.kind;
    const int padding_entry =
        kind == GroupedLayout::kDense || kind == GroupedLayout::kOffsets ? INT_MAX : 0;
    BITLANE_UNROLL
    for (int window = 0; window < kBatchWindows; ++window) {
      const int group = first_group_ + window * arch::kWarpSize + arch::lane_index();
      if (first_group_ % (kBatchWindows * arch::kWarpSize) == 0) {
        const bool has_entry = kind != GroupedLayout::kDense && group < shape_.groups;
        batch_[window] = has_entry ? entries_[group] : padding_entry;
      } else if (window + 1 < kBatchWindows) {
        batch_[window] = batch_[window + 1];
      }
    }
    return batch_[0];
  }

  BITLANE_DEVICE void read_window() {
    const int entry = read_next_entry();
    if (entries_.table.kind == GroupedLayout::kMasked) {
      const int rows_per_group = shape_.m / shape_.groups;
      begin_row_ = min(first_group_ + arch::lane_index(), shape_.groups) * rows_per_group;
      end_row_ = begin_row_ + min(max(entry, 0), rows_per_group);
      return;
    }
    const int previous_window_end = arch::shuffle_index(end_row_, arch::kWarpSize - 1);
    const auto get_previous_lane_end = [&] {
      const int end = __shfl_up_sync(arch::kAllLanes, end_row_, 1);
      return arch::lane_index() == 0 ? previous_window_end : end;
    };
    end_row_ = min(max(entry, previous_window_end), shape_.m);
    begin_row_ = get_previous_lane_end();
    if (__all_sync(arch::kAllLanes, begin_row_ <= end_row_)) return;
    end_row_ = arch::scan_lanes(end_row_, [](int a, int b) { return max(a, b); });
    begin_row_ = get_previous_lane_end();
  }

  const Shape& shape_;
  GroupTableReader entries_;
  int batch_[kBatchWindows] = {};
  int first_group_ = -arch::kWarpSize;
  int begin_row_ = 0;
  int end_row_;
};

}  // namespace bitlane::gemm::threadblock
