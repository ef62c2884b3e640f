#pragma once

#include <numeric>

#include "bitlane/arch/warp.cuh"

namespace bitlane::gemm::threadblock {

/// Partitions the rows of a tile between two loader warps. Each warp takes half of the rows. Each
/// of its four groups of eight lanes takes a quarter of that half, in ranges of `kContiguousRows`
/// rows that are interleaved with those of the other three lane groups.
template <int TileRows>
struct RowPartition {
  static constexpr int kWarps = 2;
  static constexpr int kGroupLanes = 8;
  static constexpr int kWarpLaneGroups = arch::kWarpSize / kGroupLanes;
  static constexpr int kLaneGroups = kWarps * kWarpLaneGroups;
  static constexpr int kRowsPerLaneGroup = TileRows / kLaneGroups;
  static constexpr int kContiguousRows = std::gcd(kRowsPerLaneGroup, 4);
  static_assert(TileRows % kLaneGroups == 0);

  int warp_rank;  ///< 0 or 1.

  [[nodiscard]] BITLANE_DEVICE static int get_lane_in_group() {
    return arch::lane_index() % kGroupLanes;
  }
  [[nodiscard]] BITLANE_DEVICE int get_lane_group() const {
    return warp_rank * kWarpLaneGroups + arch::lane_index() / kGroupLanes;
  }
  [[nodiscard]] BITLANE_DEVICE int get_warp_first_row() const {
    return warp_rank * TileRows / kWarps;
  }
  [[nodiscard]] BITLANE_DEVICE int get_first_row() const {
    return get_warp_first_row() + arch::lane_index() / kGroupLanes * kContiguousRows;
  }

  /// Returns the offset from a lane group's first row to its `index`-th row. The offset and
  /// `get_first_row()` have no set bit in common among their three lowest bits.
  BITLANE_DEVICE static constexpr int get_row_offset(int index) {
    return index / kContiguousRows * kWarpLaneGroups * kContiguousRows + index % kContiguousRows;
  }
};

}  // namespace bitlane::gemm::threadblock
