// The repacked layout of 4-bit weights on a GPU: the order in which MMA threads consume them.
//
// A matrix is zero-padded, divided into 64x64 weight tiles and stored as `(ceil(N / 64), ceil(K /
// 64))` tiles. A weight tile has four row groups of 16 rows, and each row group has four MMA tiles
// of 16 elements along K. Lane 4 g + t of a warp needs four pairs of adjacent elements from an MMA
// tile: pair j is in row g + 8 (j % 2), and starts at element 2 t + 8 (j / 2). One word holds those
// eight codes, with their bits arranged so that shifts and masks convert them to 16-bit floats.
#pragma once

#include <cstdint>
#include <type_traits>

#include "bitlane/formats/fp4.h"

namespace bitlane::formats {

struct Fp4WeightTile {
  static constexpr int kSize = 64;
  static constexpr int kRowGroupRows = 16;
  static constexpr int kRowGroups = kSize / kRowGroupRows;
  static constexpr int kMmaTilesK = kSize / kFp4BlockSize;

  /// One lane's codes for a row group, with one word per MMA tile along K.
  struct alignas(16) Codes {
    std::uint32_t words[kMmaTilesK];
  };

  /// The scales of rows g and g + 8, in the low and high halves of each word. An MMA tile with even
  /// `mma_k` uses bits 4 to 11 of each half, and the next tile uses the same bits after the word is
  /// rotated by 8.
  struct alignas(8) Scales {
    std::uint32_t words[kMmaTilesK / 2];
  };

  Codes codes[kRowGroups][32];
  Scales scales[kRowGroups][8];
};
static_assert(sizeof(Fp4WeightTile) * 16 == Fp4WeightTile::kSize * Fp4WeightTile::kSize * 9,
              "a weight tile must use 4.5 bits per weight");

/// Returns the position, in a word of codes, of bit `bit` of code `half` of pair `pair`. Shifting
/// the word left by 0, 3 or 6 moves the signs of pair 0, 1 or 2 to bit 15 of each half and their
/// magnitudes to bits 6 to 8, which are the positions of the E2M1 fields in bf16. Pair 3 uses the
/// remaining bits.
BITLANE_HOST_DEVICE constexpr int get_bit_position(int pair, int half, int bit) {
  if (pair < 3) return 16 * half + (bit == 3 ? 15 : 6 + bit) - 3 * pair;
  return 16 * (1 - half) + (bit < 2 ? 13 + bit : 8 + bit);
}

/// Encodes `scale` for a weight tile, as bits 7 to 14 of the fp16 value 128 * scale. With five
/// exponent bits no scale is subnormal, so bit operations also convert it to bf16. A scale whose
/// sign bit is set becomes NaN.
BITLANE_HOST_DEVICE std::uint32_t encode_repacked_scale(E4M3 scale) {
  return scale.bits >= 0x7F ? 0xFF : narrow<Float16>(widen(scale) * 128).bits >> 7;
}

BITLANE_HOST_DEVICE E4M3 decode_repacked_scale(std::uint32_t byte) {
  return narrow<E4M3>(widen(Float16{static_cast<std::uint16_t>(byte << 7)}) / 128);
}

/// Decodes one lane's fragment of an MMA tile into pairs of `Element` that hold exactly
/// code * scale / `kRescaleFactor`.
///
/// The magnitude bits are moved to the low end of the exponent field, so that the subnormals of
/// `Element` represent those of `ElementFormat`. The scale then compensates for as much of the
/// exponent bias difference as its range allows.
template <class Element, class ElementFormat>
class WeightTileDecoder {
  static constexpr bool kIsFloat16 = std::is_same_v<Element, Float16>;
  static constexpr bool kIsE0M3 = std::is_same_v<ElementFormat, E0M3>;

 public:
  static constexpr float kRescaleFactor =
      0x1p7F * (kIsE0M3 ? 4 : 1) * (kIsE0M3 && kIsFloat16 ? 4 : 1);

  BITLANE_HOST_DEVICE static void decode(std::uint32_t word, const Fp4WeightTile::Scales& scales,
                                         int mma_k, std::uint32_t (&pairs)[4]) {
    const std::uint32_t factors = widen_scales(scales.words[mma_k / 2], mma_k % 2);
    const std::uint32_t pair2_bits = arch::rotate_left(word, 6);
    // One multiplication moves bits 3, 4, 0 and 1 to bits 6, 7, 8 and 15. Its partial products do
    // not overlap.
    const std::uint32_t pair3_bits = (pair2_bits & 0x001B001BU) * 0x4108U;
    pairs[0] = Element::multiply(extract_pair(word), arch::repeat_half<0>(factors));
    pairs[1] = Element::multiply(extract_pair(word << 3), arch::repeat_half<1>(factors));
    pairs[2] = Element::multiply(extract_pair(pair2_bits), arch::repeat_half<0>(factors));
    pairs[3] = Element::multiply(extract_pair(pair3_bits), arch::repeat_half<1>(factors));
  }

 private:
  BITLANE_HOST_DEVICE static std::uint32_t extract_pair(std::uint32_t bits) {
    constexpr std::uint32_t kSigns = 0x80008000U;
    if constexpr (kIsFloat16 != kIsE0M3) {
      return (bits & kSigns) | (kIsFloat16 ? bits << 3 & 0x0E000E00U : bits >> 1 & 0x00E000E0U);
    } else {
      return bits & (kSigns | 0x01C001C0U);
    }
  }

  BITLANE_HOST_DEVICE static std::uint32_t widen_scales(std::uint32_t word, int odd) {
    if constexpr (kIsFloat16) {
      return arch::rotate_left(word, 8 * odd + 3) & 0x7F807F80U;
    } else {
      // Selecting the bits yields scale * 2^119, or 2^97 for a zero scale. Subtracting 2^97
      // (`kBias`) restores the zero and leaves every other scale unchanged.
      constexpr std::uint32_t kBias = 0x70007000U;
      const std::uint32_t aligned_word = odd == 1 ? arch::rotate_left(word, 8) : word;
      return Element::subtract(arch::select_bits(0x0FF00FF0U, aligned_word, kBias), kBias);
    }
  }
};

}  // namespace bitlane::formats
