#pragma once

#include <cstdint>

#include "bitlane/core/integers.h"
#include "bitlane/core/rows.h"
#include "bitlane/formats/elements.h"

namespace bitlane::formats {

/// Addresses the scales of 4-bit blocks, which are either row-major (linear) or swizzled into
/// 512-byte tiles of 128 rows by 4 blocks. A tile is 32 lines of 16 bytes, and line i holds rows i,
/// i + 32, i + 64 and i + 96.
struct Fp4Scales {
  static constexpr std::uint32_t kTileRows = 128;
  static constexpr std::uint32_t kTileBlocks = 4;
  static constexpr std::uint32_t kTileLines = 32;
  static constexpr std::uint32_t kTileBytes = kTileRows * kTileBlocks;

  Rows rows;  ///< In the swizzled layout, each row is a row of tiles
  // Both layouts use the same address formula, so that `at` needs no branch.
  std::uint32_t row_shift;
  std::uint32_t tile_bytes;  ///< The byte stride between consecutive groups of four blocks

  static constexpr std::int64_t get_swizzled_size(std::int64_t rows, std::int64_t blocks) {
    return ceil_div(rows, kTileRows) * ceil_div(blocks, kTileBlocks) * kTileBytes;
  }

  static Fp4Scales make_linear(Rows rows) { return {rows, 0, kTileBlocks}; }
  static Fp4Scales make_swizzled(void* data, std::int64_t blocks) {
    return {{data, static_cast<std::uint32_t>(get_swizzled_size(1, blocks))}, 7, kTileBytes};
  }

  [[nodiscard]] bool is_swizzled() const { return row_shift != 0; }

  [[nodiscard]] BITLANE_HOST_DEVICE E4M3* at(std::uint32_t row, std::uint32_t block) const {
    const std::uint32_t tile_row = row >> row_shift;
    const std::uint32_t row_in_tile = row - (tile_row << row_shift);
    const std::uint32_t offset_in_tile =
        row_in_tile % kTileLines * 16 + row_in_tile / kTileLines * kTileBlocks;
    return rows.at<E4M3>(tile_row,
                         block / kTileBlocks * tile_bytes + block % kTileBlocks + offset_in_tile);
  }
};

/// The padding of swizzled scales, divided into work items that can be zeroed in any order: first
/// one item per line of the last, partial row of tiles, then one item for the end of each row.
struct Fp4ScalePadding {
  std::uint32_t rows = 0;
  std::uint32_t blocks = 0;

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t count_lines() const {
    const std::uint32_t tiles = ceil_div(blocks, Fp4Scales::kTileBlocks);
    return rows % Fp4Scales::kTileRows == 0 ? 0 : tiles * Fp4Scales::kTileLines;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t count_work_items() const {
    return count_lines() + (blocks % Fp4Scales::kTileBlocks == 0 ? 0 : rows);
  }

  BITLANE_HOST_DEVICE void zero(const Fp4Scales& scales, std::uint32_t item_index) const {
    if (item_index >= count_lines()) {
      for (std::uint32_t block = blocks; block % Fp4Scales::kTileBlocks != 0; ++block) {
        *scales.at(item_index - count_lines(), block) = {};
      }
      return;
    }
    const std::uint32_t first_row =
        rows - rows % Fp4Scales::kTileRows + item_index % Fp4Scales::kTileLines;
    auto* line = reinterpret_cast<std::uint32_t*>(
        scales.at(first_row, item_index / Fp4Scales::kTileLines * Fp4Scales::kTileBlocks));
    BITLANE_UNROLL
    for (std::uint32_t word = 0; word < 4; ++word) {
      if (first_row + word * Fp4Scales::kTileLines >= rows) line[word] = 0;
    }
  }
};

}  // namespace bitlane::formats
