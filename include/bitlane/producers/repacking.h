#pragma once

#include <cstdint>

#include "bitlane/core/integers.h"
#include "bitlane/core/rows.h"
#include "bitlane/formats/fp4_scales.h"
#include "bitlane/formats/fp4_weight_tile.h"

namespace bitlane::producers {

/// Converts 4-bit weights between the row-major and the repacked layout. A work unit covers two
/// consecutive MMA tiles along K for rows g and g + 8 of a row group, which share one word of
/// scales.
struct RepackParams {
  using WeightTile = formats::Fp4WeightTile;
  static constexpr int kMmaTilesKPerUnit = 2;
  static constexpr std::uint32_t kWeightTileUnits =
      WeightTile::kRowGroups * 8 * WeightTile::kMmaTilesK / kMmaTilesKPerUnit;

  Rows codes;
  formats::Fp4Scales scales;
  WeightTile* weight_tiles;
  std::uint32_t matrix_count;
  std::uint32_t rows;            ///< The row count of one matrix.
  std::uint32_t blocks_per_row;  ///< The number of 16-element blocks in a row.
  bool to_repacked;

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t count_weight_tiles() const {
    return matrix_count * ceil_div(rows, WeightTile::kSize) *
           ceil_div(blocks_per_row, WeightTile::kMmaTilesK);
  }

  BITLANE_HOST_DEVICE void repack_unit(std::uint32_t weight_tile, std::uint32_t unit) const {
    to_repacked ? repack_unit<true>(weight_tile, unit) : repack_unit<false>(weight_tile, unit);
  }

 private:
  struct alignas(16) RowCodes {
    formats::Fp4Codes blocks[kMmaTilesKPerUnit];
  };
  struct alignas(2) RowScales {
    formats::E4M3 blocks[kMmaTilesKPerUnit];
  };

  struct alignas(8) LaneCodes {
    std::uint32_t words[kMmaTilesKPerUnit];
  };

  /// A work unit in both the repacked and the row-major layout.
  struct Unit {
    LaneCodes lanes[4];
    std::uint32_t scales;
    RowCodes row_codes[2];
    RowScales row_scales[2];
  };

  template <bool ToWeightTiles>
  BITLANE_HOST_DEVICE void repack_unit(std::uint32_t weight_tile, std::uint32_t index) const {
    const std::uint32_t row_group = index / 16;
    const std::uint32_t mma_row = index / 2 % 8;
    const std::uint32_t k_half = index % 2;
    Unit unit{};
    const auto copy_weight_tile = [&] {
      BITLANE_UNROLL
      for (int lane = 0; lane < 4; ++lane) {
        auto* lane_codes = reinterpret_cast<LaneCodes*>(
            &weight_tiles[weight_tile].codes[row_group][4 * mma_row + lane]);
        copy<!ToWeightTiles>(lane_codes[k_half], unit.lanes[lane]);
      }
      copy<!ToWeightTiles>(weight_tiles[weight_tile].scales[row_group][mma_row].words[k_half],
                           unit.scales);
    };
    const auto copy_rows = [&] {
      const std::uint32_t tile_count_k = ceil_div(blocks_per_row, WeightTile::kMmaTilesK);
      const std::uint32_t tile_count_n = ceil_div(rows, WeightTile::kSize);
      const std::uint32_t block =
          weight_tile % tile_count_k * WeightTile::kMmaTilesK + k_half * kMmaTilesKPerUnit;
      BITLANE_UNROLL
      for (int row_half = 0; row_half < 2; ++row_half) {
        const std::uint32_t row = weight_tile / tile_count_k % tile_count_n * WeightTile::kSize +
                                  row_group * WeightTile::kRowGroupRows + 8 * row_half + mma_row;
        if (row >= rows || block >= blocks_per_row) continue;
        const std::uint32_t global_row = weight_tile / tile_count_k / tile_count_n * rows + row;
        copy_blocks<ToWeightTiles>(
            reinterpret_cast<formats::Fp4Codes*>(codes.at<std::uint8_t>(global_row, 8 * block)),
            unit.row_codes[row_half], blocks_per_row - block);
        copy_blocks<ToWeightTiles>(scales.at(global_row, block), unit.row_scales[row_half],
                                   blocks_per_row - block);
      }
    };
    ToWeightTiles ? copy_rows() : copy_weight_tile();
    BITLANE_UNROLL
    for (int mma_k = 0; mma_k < kMmaTilesKPerUnit; ++mma_k) convert<ToWeightTiles>(unit, mma_k);
    ToWeightTiles ? copy_weight_tile() : copy_rows();
  }

  template <bool IsLoad, class Value>
  BITLANE_HOST_DEVICE static void copy(Value& in_memory, Value& in_registers) {
    (IsLoad ? in_registers : in_memory) = IsLoad ? in_memory : in_registers;
  }

  /// Copies `row` with one vector access if `count` and the alignment of `first` allow it, because
  /// narrow stores would be the kernel's bottleneck.
  template <bool IsLoad, class Block, class Row>
  BITLANE_HOST_DEVICE static void copy_blocks(Block* first, Row& row, std::uint32_t count) {
    if (count >= kMmaTilesKPerUnit && reinterpret_cast<std::uintptr_t>(first) % alignof(Row) == 0) {
      return copy<IsLoad>(*reinterpret_cast<Row*>(first), row);
    }
    BITLANE_UNROLL
    for (std::uint32_t block = 0; block < kMmaTilesKPerUnit; ++block) {
      if (block < count) copy<IsLoad>(first[block], row.blocks[block]);
    }
  }

  template <bool ToWeightTiles>
  BITLANE_HOST_DEVICE static void convert(Unit& unit, int mma_k) {
    std::uint32_t planes[4];
    for (int lane = 0; lane < 4; ++lane) planes[lane] = unit.lanes[lane].words[mma_k];
    transpose_bytes(planes);
    BITLANE_UNROLL
    for (int row_half = 0; row_half < 2; ++row_half) {
      convert_codes<ToWeightTiles>(unit.row_codes[row_half].blocks[mma_k], planes, row_half);
      convert_scale<ToWeightTiles>(unit.row_scales[row_half].blocks[mma_k], unit.scales,
                                   (16 * row_half + 4 + 24 * mma_k) % 32);
    }
    transpose_bytes(planes);
    for (int lane = 0; lane < 4; ++lane) unit.lanes[lane].words[mma_k] = planes[lane];
  }

  BITLANE_HOST_DEVICE static void transpose_bytes(std::uint32_t (&words)[4]) {
    BITLANE_UNROLL
    for (int round = 0; round < 2; ++round) {
      const auto [first, second, third, fourth] = words;
      words[0] = arch::byte_permute(first, third, 0x5140);
      words[1] = arch::byte_permute(first, third, 0x7362);
      words[2] = arch::byte_permute(second, fourth, 0x5140);
      words[3] = arch::byte_permute(second, fourth, 0x7362);
    }
  }

  /// Byte t of `planes[i]` is byte i of lane t's word. Byte t of each word of `block` also belongs
  /// to lane t, so each iteration moves one bit for all four lanes.
  template <bool ToWeightTiles>
  BITLANE_HOST_DEVICE static void convert_codes(formats::Fp4Codes& block,
                                                std::uint32_t (&planes)[4], int row_half) {
    constexpr std::uint32_t kByteLsbMask = 0x01010101;
    BITLANE_UNROLL
    for (int bit = 0; bit < 16; ++bit) {
      const int bit_position =
          formats::get_bit_position(bit / 8 * 2 + row_half, bit / 4 % 2, bit % 4);
      if constexpr (ToWeightTiles) {
        planes[bit_position / 8] |= (block.words[bit / 8] >> bit % 8 & kByteLsbMask)
                                    << bit_position % 8;
      } else {
        block.words[bit / 8] |= (planes[bit_position / 8] >> bit_position % 8 & kByteLsbMask)
                                << bit % 8;
      }
    }
  }

  /// The scale's byte starts at `bit_position` in `word`, and may wrap around to bit 0.
  template <bool ToWeightTiles>
  BITLANE_HOST_DEVICE static void convert_scale(formats::E4M3& scale, std::uint32_t& word,
                                                int bit_position) {
    if constexpr (ToWeightTiles) {
      word |= arch::rotate_left(formats::encode_repacked_scale(scale), bit_position);
    } else {
      scale = formats::decode_repacked_scale(arch::rotate_left(word, 32 - bit_position) & 0xFF);
    }
  }
};

}  // namespace bitlane::producers
