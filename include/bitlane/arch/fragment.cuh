#pragma once

#include "bitlane/arch/warp.cuh"

namespace bitlane::arch {

inline constexpr int kMmaM = 16;
/// The row stride between a warp's MMA tiles in the blockwise GEMM: one tile per scale block.
inline constexpr int kBlockwiseMmaTileStride = 128;

/// One thread's fragment of its warp's accumulators, which cover `MmaTilesM` * 16 rows by `Width`
/// columns. The values are in the tensor cores' layout: each group of four is two adjacent columns
/// of one row of a 16x8 MMA tile, then the same columns eight rows below. MMA rows are output rows,
/// or output columns if the operands are swapped.
///
/// MMA tiles along M start `MmaTileStride` rows apart. Other warps' tiles fill any gaps.
template <int Width, int MmaTilesM = 1, int MmaTileStride = kMmaM>
struct Fragment {
  static constexpr int kMmaTilesM = MmaTilesM;
  static constexpr int kMmaTileStride = MmaTileStride;
  static constexpr int kMmaRows = kMmaM * MmaTilesM;
  static constexpr int kWidth = Width;
  static constexpr int kMmaTileSize = Width / 2;
  static constexpr int kSize = MmaTilesM * kMmaTileSize;

  float values[kSize];

  /// Returns the first MMA row of `warp` within the CTA tile. `mma_row` is relative to this row.
  BITLANE_DEVICE static constexpr int first_mma_row(int warp) {
    return warp * (MmaTileStride == kMmaM ? kMmaRows : kMmaM);
  }

  /// Returns the first row of the 8-row group that contains `values[index]`.
  BITLANE_DEVICE static constexpr int get_row_group_offset(int index) {
    return index / kMmaTileSize * MmaTileStride + index / 2 % 2 * 8;
  }
  /// Returns the index along N of the 8-column MMA tile that contains `values[index]`.
  BITLANE_DEVICE static constexpr int get_mma_n(int index) { return index % kMmaTileSize / 4; }

  BITLANE_DEVICE static int mma_row(int index, int lane = lane_index()) {
    return get_row_group_offset(index) + lane / 4;
  }
  BITLANE_DEVICE static int mma_column(int index, int lane = lane_index()) {
    return get_mma_n(index) * 8 + lane % 4 * 2 + index % 2;
  }

  /// Replaces each value with `function(value)`.
  template <class Function>
  BITLANE_DEVICE void update(Function function) {
    BITLANE_UNROLL
    for (float& value : values) value = function(value);
  }

  BITLANE_DEVICE void fill(float value) {
    update([value](float) { return value; });
  }
};

}  // namespace bitlane::arch
