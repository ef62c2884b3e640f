// A grouping tells the tile scheduler which rows belong to which group. It divides the rows into
// numbered row blocks of `TileRows` rows. A whole warp calls each of its methods:
//
//   RasterGroup find_raster_group(block, use_raster_groups)
//       Returns the consecutive row blocks around `block` that share their weights, or only `block`
//       if `use_raster_groups` is false. The result is empty past the last row block. `block` must
//       not decrease from one call to the next.
//   RowBlock make_row_block(block)
//       Returns a row block of the raster group that was found last.
//
// A grouping performs the PDL wait only if it reads memory, and as late as possible.
#pragma once

#include <cstdint>

#include "bitlane/arch/warp.cuh"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/group_table.cuh"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// The maximum number of row blocks in a raster group. A wave over 16 row blocks covers a roughly
/// square region of the output, which minimizes the memory traffic.
inline constexpr int kMaxSwizzleSize = 16;

struct RasterGroup {
  int first_block;
  int block_count;
};

/// Tracks which groups among the rows of a row block still need a work tile. Lane i holds the
/// groups of rows i, i + 32, and so on.
template <int TileRows>
class RowBlock {
 public:
  static constexpr int kMaskWords = ceil_div(TileRows, arch::kWarpSize);

  /// For rows past the end, `get_row_group` is called with the last row instead. This avoids a
  /// branch, so all of its loads are in flight together.
  template <class GetRowGroup>
  BITLANE_DEVICE RowBlock(int first_row, int end_row, GetRowGroup get_row_group)
      : first_row_(first_row), row_count_(min(end_row - first_row, TileRows)) {
    end_row = first_row + row_count_;
    BITLANE_UNROLL
    for (int word = 0; word < kMaskWords; ++word) {
      const int row = first_row + word * arch::kWarpSize + arch::lane_index();
      const int group = get_row_group(min(row, end_row - 1));
      groups_[word] = row < end_row ? group : kNoRow;
    }
  }

  BITLANE_DEVICE RowBlock() : RowBlock(0, 0, [](int) { return kNoRow; }) {}

  [[nodiscard]] BITLANE_DEVICE int first_row() const { return first_row_; }
  [[nodiscard]] BITLANE_DEVICE int row_count() const { return row_count_; }

  /// Returns the largest remaining group, or `kNoRow` if none remains.
  [[nodiscard]] BITLANE_DEVICE int find_next_group() const {
    int max_group = kNoRow;
    BITLANE_UNROLL
    for (const int group : groups_) max_group = max(max_group, group);
    return __reduce_max_sync(arch::kAllLanes, max_group);
  }

  BITLANE_DEVICE void write_row_mask(int group, WorkTileInfo& tile) const {
    BITLANE_UNROLL
    for (int word = 0; word < kMaskWords; ++word) {
      tile.row_mask[word] = __ballot_sync(arch::kAllLanes, groups_[word] == group);
    }
  }

  BITLANE_DEVICE void remove_group(int group) {
    BITLANE_UNROLL
    for (int& lane_row_group : groups_)
      lane_row_group = lane_row_group == group ? kNoRow : lane_row_group;
  }

 private:
  int first_row_;
  int row_count_;
  int groups_[kMaskWords];
};

/// The grouping for a table that holds the group index of each row, in any order.
template <int TileRows>
class GroupByIndices {
 public:
  BITLANE_DEVICE GroupByIndices(const Shape& shape, const GroupTable& indices)
      : shape_(shape), indices_{indices} {}

  /// Classifies each row block by the group of its first row. A misprediction only reduces
  /// locality.
  [[nodiscard]] BITLANE_DEVICE RasterGroup find_raster_group(int block,
                                                             bool use_raster_groups) const {
    const int block_count = ceil_div(shape_.m, TileRows);
    if (block >= block_count) return {block, 0};
    if (!use_raster_groups) return {block, 1};

    const int lane = arch::lane_index();
    const int window_begin = block / kMaxSwizzleSize * kMaxSwizzleSize;
    const int window_size = min(kMaxSwizzleSize, block_count - window_begin);
    const int lane_row = (window_begin + min(lane, window_size - 1)) * TileRows;
    indices_.wait_until_ready(lane_row);
    const int group = indices_[lane_row];
    const int previous_group = __shfl_up_sync(arch::kAllLanes, group, 1);
    const unsigned boundary_mask =
        __ballot_sync(arch::kAllLanes, lane == 0 || lane >= window_size || group != previous_group);
    const unsigned prefix_mask = (2U << (block - window_begin)) - 1;
    const int first = 31 - __clz(static_cast<int>(boundary_mask & prefix_mask));
    const int end = __ffs(static_cast<int>(boundary_mask & ~prefix_mask)) - 1;
    return {window_begin + first, end - first};
  }

  [[nodiscard]] BITLANE_DEVICE RowBlock<TileRows> make_row_block(int block) const {
    const int lane_row = block * TileRows + arch::lane_index() * RowBlock<TileRows>::kMaskWords;
    indices_.wait_until_ready(min(lane_row, shape_.m - 1));
    return {block * TileRows, shape_.m,
            [&](int row) { return decode_group_index(indices_[row], shape_); }};
  }

 private:
  const Shape& shape_;
  GroupTableReader indices_;
};

/// The grouping for groups that are ranges of rows. Each group starts a new row block, so group
/// boundaries need no alignment.
template <int TileRows>
class GroupByRanges {
 public:
  BITLANE_DEVICE GroupByRanges(const Shape& shape, const GroupTable& table)
      : shape_(shape), ranges_(shape, table) {}

  BITLANE_DEVICE RasterGroup find_raster_group(int block, bool use_raster_groups) {
    if (block >= window_end_block_) {
      do {
        if (!ranges_.advance()) return {block, 0};
        end_block_ = window_end_block_;
        window_end_block_ += __reduce_add_sync(arch::kAllLanes, get_lane_block_count());
      } while (block >= window_end_block_);
      end_block_ += arch::scan_lanes(get_lane_block_count(), [](int a, int b) { return a + b; });
    }
    found_lane_ = __popc(__ballot_sync(arch::kAllLanes, end_block_ <= block));
    const int end = arch::shuffle_index(end_block_, found_lane_);
    const int begin = arch::shuffle_index(get_begin_block(), found_lane_);
    const int first = begin + (block - begin) / kMaxSwizzleSize * kMaxSwizzleSize;
    return use_raster_groups ? RasterGroup{first, min(kMaxSwizzleSize, end - first)}
                             : RasterGroup{block, 1};
  }

  [[nodiscard]] BITLANE_DEVICE RowBlock<TileRows> make_row_block(int block) const {
    const int first_row = arch::shuffle_index(ranges_.begin_row(), found_lane_) +
                          (block - arch::shuffle_index(get_begin_block(), found_lane_)) * TileRows;
    const int group = ranges_.first_group() + found_lane_;
    return {first_row, arch::shuffle_index(ranges_.end_row(), found_lane_),
            [&](int) { return group < shape_.groups ? group : kZeroRow; }};
  }

 private:
  [[nodiscard]] BITLANE_DEVICE int get_lane_block_count() const {
    return ceil_div(ranges_.end_row() - ranges_.begin_row(), TileRows);
  }
  [[nodiscard]] BITLANE_DEVICE int get_begin_block() const {
    return end_block_ - get_lane_block_count();
  }

  const Shape& shape_;
  RangeWindow ranges_;
  /// The number of row blocks up to the end of the current window.
  int window_end_block_ = 0;
  int found_lane_ = 0;
  int end_block_ = 0;
};

}  // namespace bitlane::gemm::threadblock
