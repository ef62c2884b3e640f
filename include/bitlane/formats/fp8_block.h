#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "bitlane/arch/math.h"
#include "bitlane/core/integers.h"
#include "bitlane/formats/elements.h"

namespace bitlane::formats {

/// E4M3 codes with one fp32 scale for each 1x128 block of activations or 128x128 block of
/// weights. An element is its code times its block's scale. Edge blocks may be partial.
struct Fp8Block {
  static constexpr int kSize = 128;

  /// Returns the scale of a block whose largest magnitude is `amax`. The lower bound `FLT_MIN`
  /// keeps the reciprocal finite. A block that contains a NaN or an infinity gets a NaN scale,
  /// which propagates to the result.
  BITLANE_HOST_DEVICE static float compute_scale(float amax) {
    return amax < INFINITY ? fmaxf(amax / E4M3::kMax, FLT_MIN) : NAN;
  }
};

/// Maps a row of elements to its row of scales. The rows form matrices of `matrix_rows` rows each
/// (experts, and the gate and up halves), and each matrix starts a new grid of blocks that are
/// `block_rows` rows high.
struct ScaleGrid {
  std::uint32_t matrix_rows;
  std::uint32_t block_rows;

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t count_row_blocks() const {
    return ceil_div(matrix_rows, block_rows);
  }
  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t get_scale_row(std::uint32_t row) const {
    if (block_rows == 1) return row;
    return row / matrix_rows * count_row_blocks() + row % matrix_rows / block_rows;
  }
};

}  // namespace bitlane::formats
