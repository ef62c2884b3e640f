#pragma once

#include <climits>
#include <cstdint>

#include "bitlane/core/macros.h"

namespace bitlane::gemm::threadblock {

// Sentinel values for the group of a row. Valid group indices are larger, so the scheduler
// processes them first.
inline constexpr int kZeroRow = -1;
inline constexpr int kNanRow = -2;
inline constexpr int kNoRow = INT_MIN;

enum class SharedOperand : std::uint8_t { kNone, kA, kB };

/// One unit of work: the rows of one group within a row block, times a range of columns. The
/// loaders, the main loop and the epilogue have no other information about the grouped layout.
struct alignas(16) WorkTileInfo {
  static constexpr int kMaxRows = 256;

  int first_row;
  int first_column;  ///< The first column, relative to the start of `part`.
  int part;
  /// A gated tile has `part_width` columns of the gate projection, followed by the same columns of
  /// the up projection.
  int part_width;
  /// The group index, or a sentinel. A `kZeroRow` or `kNanRow` tile has no k-tiles, and fills its
  /// rows with zeros or NaN. `kNoRow` marks the end of the work.
  int group;
  int k_tile_begin;
  int k_tile_count;      ///< The number of k-tiles, each of which takes one pipeline stage.
  int row_count;         ///< Only the first `row_count` rows can belong to `group`.
  SharedOperand shared;  ///< The operand that is shared with the other CTA of the cluster.
  /// One bit per row, set for the rows to write. The other rows are also loaded and multiplied, and
  /// may hold arbitrary data.
  std::uint32_t row_mask[kMaxRows / 32];

  /// `get_part_index` and `get_column` locate the weights that column `tile_column` of this tile
  /// multiplies: the part, and the column within that part.
  [[nodiscard]] BITLANE_DEVICE int get_part_index(int tile_column) const {
    return tile_column < part_width ? part : 1;
  }
  [[nodiscard]] BITLANE_DEVICE int get_column(int tile_column) const {
    return first_column + (tile_column < part_width ? tile_column : tile_column - part_width);
  }

  /// Returns the bits of `row_mask` from `row` to the end of its 32-bit word, with `row` at bit 0.
  [[nodiscard]] BITLANE_DEVICE std::uint32_t get_row_mask_bits(int row) const {
    return row_mask[row / 32] >> (row % 32);
  }
};

}  // namespace bitlane::gemm::threadblock
