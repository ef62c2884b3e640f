// Tests the repacked weight layout and its decoder against the definitions of the formats. The GPU
// runs the same code.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "bitlane/formats/fp4_weight_tile.h"
#include "bitlane/producers.h"

namespace bitlane::formats {
namespace {

// Each of the 128 scale codes is used by 16 blocks, which together have every 4-bit code at every
// position of a block.
constexpr int kRows = 64;
constexpr int kBlocks = 32;

int get_code(int row, int column) { return (column + column / 16 + row * 7) % 16; }
int get_scale_code(int row, int block) { return row + block / 16 * kRows; }

std::vector<Fp4WeightTile> make_weight_tiles() {
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < 16 * kBlocks; column += 2) {
      codes.push_back(get_code(row, column) + 16 * get_code(row, column + 1));
      if (column % 16 == 0) scales.push_back(get_scale_code(row, column / 16));
    }
  }
  std::vector<Fp4WeightTile> weight_tiles(kBlocks / Fp4WeightTile::kMmaTilesK);
  const auto make_view = [](void* data, const Extents& shape) {
    return TensorView::dense(data, DType::kUInt8, {}, shape);
  };
  reorder({.codes = make_view(codes.data(), {kRows, 8 * kBlocks}),
           .scales = make_view(scales.data(), {kRows, kBlocks}),
           .format = Format::kNvfp4},
          {.codes = make_view(weight_tiles.data(), shape_in_cells({kRows, 16 * kBlocks}, false)),
           .scales = std::nullopt,
           .format = Format::kNvfp4,
           .in_cells = MatrixShape{kRows, 16 * kBlocks}},
          nullptr);
  return weight_tiles;
}

double dequantize_reference(const std::vector<double>& magnitudes, int code, int scale) {
  if (scale == 0x7F) return NAN;
  const double factor =
      scale < 8 ? std::ldexp(scale, -9) : std::ldexp(8 + scale % 8, scale / 8 - 10);
  return (code < 8 ? 1 : -1) * magnitudes[code % 8] * factor;
}

template <class Element, class ElementFormat>
void expect_exact_decoding(const std::vector<double>& magnitudes) {
  using Decoder = WeightTileDecoder<Element, ElementFormat>;
  const std::vector<Fp4WeightTile> weight_tiles = make_weight_tiles();
  for (int thread = 0; thread < 128 * kBlocks; ++thread) {
    const int block = thread / 128;
    const int row_group = thread / 32 % 4;
    const int lane = thread % 32;
    const Fp4WeightTile& weight_tile = weight_tiles[block / 4];
    std::uint32_t pairs[4];
    Decoder::decode(weight_tile.codes[row_group][lane].words[block % 4],
                    weight_tile.scales[row_group][lane / 4], block % 4, pairs);
    for (int index = 0; index < 8; ++index) {
      const int row = 16 * row_group + lane / 4 + index / 2 % 2 * 8;
      const int column = 16 * block + lane % 4 * 2 + index / 4 * 8 + index % 2;
      const FloatPair pair = Element::unpack(pairs[index / 2]);
      const double actual = (index % 2 == 0 ? pair.first : pair.second) * Decoder::kRescaleFactor;
      const double expected =
          dequantize_reference(magnitudes, get_code(row, column), get_scale_code(row, block));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual) : actual == expected)
          << "row " << row << ", column " << column << ": " << actual << " for " << expected;
    }
  }
}

TEST(Fp4Decoding, EveryE2M1CodeAndScaleDecodesExactly) {
  const std::vector<double> magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  expect_exact_decoding<BFloat16, E2M1>(magnitudes);
  expect_exact_decoding<Float16, E2M1>(magnitudes);
}

TEST(Fp4Decoding, EveryE0M3CodeAndScaleDecodesExactly) {
  const std::vector<double> magnitudes{0, 1, 2, 3, 4, 5, 6, 7};
  expect_exact_decoding<BFloat16, E0M3>(magnitudes);
  expect_exact_decoding<Float16, E0M3>(magnitudes);
}

}  // namespace
}  // namespace bitlane::formats
