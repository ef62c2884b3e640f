// The 4-bit formats. A block is 16 codes, the first in the lowest nibble, and one E4M3 scale. A
// code is a sign bit above a 3-bit index into the format's table of magnitudes.
#pragma once

#include <cmath>
#include <cstdint>

#include "bitlane/arch/math.h"
#include "bitlane/formats/elements.h"

#ifdef __CUDACC__
#include <cuda_fp4.h>
#endif

namespace bitlane::formats {

inline constexpr int kFp4BlockSize = 16;

struct alignas(8) Fp4Codes {
  std::uint32_t words[2];
};

struct Fp4Block {
  Fp4Codes codes;
  E4M3 scale;
};

/// A format's eight magnitudes, each stored as the upper byte of its fp16 encoding. The lower byte
/// of every encoding is zero.
struct Fp4Table {
  std::uint32_t low;
  std::uint32_t high;
};

namespace detail {

/// Adding this constant rounds to an integer, ties to even, and leaves that integer in the lowest
/// mantissa bits.
inline constexpr float kRoundingBias = 0x1p23F;
inline constexpr std::uint32_t kRoundingBiasBits = 0x4B000000;

/// Packs eight `values` into one word of codes. `encode_magnitude(magnitude)` must return
/// `kRoundingBiasBits` plus the index of the magnitude in the format's table.
template <class EncodeMagnitude>
BITLANE_HOST_DEVICE std::uint32_t pack_codes(const float* values,
                                             EncodeMagnitude encode_magnitude) {
  std::uint32_t word = 0;
  BITLANE_UNROLL
  for (int index = 7; index >= 0; --index) {
    word = arch::shift_in_top_bit(word, bit_cast<std::uint32_t>(values[index]));
    word = word * 8 + encode_magnitude(fabsf(values[index]));
  }
  return word - kRoundingBiasBits * 0x11111111U;
}

}  // namespace detail

/// The FP4 format with magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. `pack` rounds to nearest, ties to
/// the even code, and requires magnitudes below `kOverflow`.
struct E2M1 {
  static constexpr float kMaxValue = 6;
  static constexpr float kOverflow = 7;
  static constexpr Fp4Table kTable{0x3E3C3800, 0x46444240};

  BITLANE_HOST_DEVICE static std::uint32_t pack(const float* values) {
    // The index is a concave function of the magnitude: the minimum of three linear functions.
    return detail::pack_codes(values, [](float magnitude) {
      const auto evaluate_line = [&](float slope, float intercept) {
        return bit_cast<std::uint32_t>(fmaf(magnitude, slope, detail::kRoundingBias + intercept));
      };
      return arch::min3(evaluate_line(2, 0), evaluate_line(1, 2), evaluate_line(0.5F, 4));
    });
  }

#if __CUDA_ARCH__ >= 1000
  /// Equivalent to `pack`, using Blackwell's conversion instruction.
  BITLANE_DEVICE static std::uint32_t convert(const float* values) {
    std::uint32_t word = 0;
    BITLANE_UNROLL
    for (int index = 0; index < 8; index += 2) {
      const float2 pair{values[index], values[index + 1]};
      word |= std::uint32_t{__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)}
              << (4 * index);
    }
    return word;
  }
#endif
};

/// The 4-bit format whose magnitudes are the integers from 0 to 7.
struct E0M3 {
  static constexpr float kMaxValue = 7;
  static constexpr float kOverflow = 7.5F;
  static constexpr Fp4Table kTable{0x42403C00, 0x47464544};

  BITLANE_HOST_DEVICE static std::uint32_t pack(const float* values) {
    return detail::pack_codes(values, [](float magnitude) {
      return bit_cast<std::uint32_t>(magnitude + detail::kRoundingBias);
    });
  }
};

/// Quantizes blocks of 16 values to `ElementFormat`. All 4-bit quantization uses this class.
template <class ElementFormat>
class Fp4Quantizer {
 public:
  /// `is_native` enables the hardware conversion instruction, if the GPU has one for the format.
  BITLANE_HOST_DEVICE explicit Fp4Quantizer(float global_scale, bool is_native = false)
      : global_scale_(global_scale),
        scale_divisor_(ElementFormat::kMaxValue * global_scale),
        is_native_(is_native) {}

  /// Quantizes one block, and overwrites `values`. `amax` is their largest magnitude, or NaN.
  BITLANE_HOST_DEVICE Fp4Block operator()(float (&values)[kFp4BlockSize], float amax) const {
    constexpr std::uint8_t kNan = 0x7F;
    constexpr std::uint8_t kMinScaleBits = 0x01;
    if (!(amax > 0 && amax < INFINITY)) return {{}, {amax == 0 ? std::uint8_t{0} : kNan}};

    const float ratio = scale_divisor_.divide(
        fminf(amax, 2 * E4M3::kMax * ElementFormat::kMaxValue * global_scale_));
    E4M3 scale = narrow<E4M3>(ratio);
    if (scale.bits == 0) scale.bits = kMinScaleBits;
    const float reciprocal = arch::reciprocal(widen(scale) * global_scale_);
    BITLANE_UNROLL
    for (float& value : values) value = arch::multiply_rn(value, reciprocal);
    // A scaled value can reach `kOverflow` only if the scale is saturated or subnormal.
    if (amax * reciprocal >= ElementFormat::kOverflow) {
      BITLANE_UNROLL
      for (float& value : values)
        value = fmaxf(fminf(value, ElementFormat::kMaxValue), -ElementFormat::kMaxValue);
    }
    if constexpr (requires { ElementFormat::convert(values); }) {
      if (is_native_)
        return {{ElementFormat::convert(values), ElementFormat::convert(values + 8)}, scale};
    }
    return {{ElementFormat::pack(values), ElementFormat::pack(values + 8)}, scale};
  }

 private:
  float global_scale_;
  arch::Divisor scale_divisor_;
  bool is_native_;
};

/// Decodes `block` into `pairs` of fp16 values of code * scale, which fp16 represents exactly.
BITLANE_HOST_DEVICE void decode(const Fp4Block& block, Fp4Table table,
                                Float16::Pair (&pairs)[kFp4BlockSize / 2]) {
  const Float16::Pair scales = E4M3::to_float16(static_cast<E4M3::Pair>(block.scale.bits * 0x101));
  BITLANE_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    const std::uint32_t word = block.codes.words[quad / 2];
    const bool is_upper_half = quad % 2 == 1;
    const std::uint32_t indices = (word & 0x77777777U) >> (is_upper_half ? 16 : 0);
    const std::uint32_t signs =
        arch::byte_permute(word << 4, word, is_upper_half ? 0x7362 : 0x5140);
    const std::uint32_t bytes =
        arch::byte_permute(table.low, table.high, indices) | (signs & 0x80808080U);
    pairs[2 * quad] = Float16::multiply(arch::byte_permute(bytes, 0, 0x1404), scales);
    pairs[2 * quad + 1] = Float16::multiply(arch::byte_permute(bytes, 0, 0x3424), scales);
  }
}

/// Applies the 16-point Hadamard transform, which is its own inverse, to `values` in place:
/// out[i] = 1/4 * sum over j of (-1)^popcount(i & j) * in[j].
BITLANE_HOST_DEVICE void rotate(float (&values)[kFp4BlockSize]) {
  BITLANE_UNROLL
  for (int distance = 1; distance < kFp4BlockSize; distance *= 2) {
    const float factor = distance == 1 ? 0.25F : 1.0F;
    BITLANE_UNROLL
    for (int index = 0; index < kFp4BlockSize; ++index) {
      if ((index & distance) != 0) continue;
      const float first = values[index];
      const float second = values[index + distance] * factor;
      values[index] = first * factor + second;
      values[index + distance] = first * factor - second;
    }
  }
}

}  // namespace bitlane::formats
