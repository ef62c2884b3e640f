// Scalar operations with a fast device implementation and a portable host implementation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "bitlane/core/macros.h"

namespace bitlane::arch {

// `fmaxf` and `fminf` ignore a NaN operand. The next two functions propagate it.

BITLANE_HOST_DEVICE float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || std::isnan(a) ? a : b;
#endif
}

/// Clamps `value` to [-limit, limit].
BITLANE_HOST_DEVICE float clamp_or_nan(float value, float limit) {
#if __CUDA_ARCH__ >= 860
  float result;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(limit));
  return result;
#else
  return max_or_nan(-max_or_nan(-value, -limit), -limit);
#endif
}

/// Returns a * b, which is never contracted with a later addition into an FMA.
BITLANE_HOST_DEVICE float multiply_rn(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

BITLANE_HOST_DEVICE float rsqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0F / std::sqrt(x);
#endif
}

BITLANE_HOST_DEVICE std::uint32_t min3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
#ifdef __CUDA_ARCH__
  return __vimin3_u32(a, b, c);
#else
  return std::min({a, b, c});
#endif
}

/// Shifts `word` left by one bit, and shifts in the most significant bit of `source`.
BITLANE_HOST_DEVICE std::uint32_t shift_in_top_bit(std::uint32_t word, std::uint32_t source) {
#ifdef __CUDA_ARCH__
  return __funnelshift_l(source, word, 1);
#else
  return word << 1 | source >> 31;
#endif
}

/// Rotates `word` left by `shift` bits, from 1 to 31. The device version uses inline PTX, because
/// the compiler would otherwise emit an extra shift.
BITLANE_HOST_DEVICE std::uint32_t rotate_left(std::uint32_t word, int shift) {
#ifdef __CUDA_ARCH__
  asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(word) : "r"(shift));
  return word;
#else
  return word << shift | word >> (32 - shift);
#endif
}

/// Returns the bits of `if_set` where `mask` is 1, and those of `if_clear` elsewhere. This is one
/// instruction, even if two of the arguments are constants.
BITLANE_HOST_DEVICE std::uint32_t select_bits(std::uint32_t mask, std::uint32_t if_set,
                                              std::uint32_t if_clear) {
#ifdef __CUDA_ARCH__
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(if_set), "r"(if_clear));
  return result;
#else
  return (if_set & mask) | (if_clear & ~mask);
#endif
}

/// Broadcasts the 16-bit half `Half` of `word` to both halves. Packed 16-bit arithmetic
/// instructions do this at no cost.
template <int Half>
BITLANE_HOST_DEVICE std::uint32_t repeat_half(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[Half]));
  return word;
#else
  return (word >> (16 * Half) & 0xFFFFU) * 0x10001U;
#endif
}

/// Byte i of the result is the byte of `high`:`low` that nibble i of `selectors` (0 to 7) indexes.
BITLANE_HOST_DEVICE std::uint32_t byte_permute(std::uint32_t low, std::uint32_t high,
                                               std::uint32_t selectors) {
  std::uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
#else
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  for (int index = 0; index < 4; ++index) {
    result |= static_cast<std::uint32_t>(bytes >> (8 * (selectors >> (4 * index) & 7)) & 0xFF)
              << (8 * index);
  }
#endif
  return result;
}

/// Sign-extends each of the two bytes in half `Half` of `word` to 16 bits.
template <int Half>
BITLANE_HOST_DEVICE std::uint32_t extend_bytes(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  // In `prmt`, adding 8 to a selector replicates the sign bit of the selected byte.
  return byte_permute(word, 0, Half == 0 ? 0x9180 : 0xB3A2);
#else
  const std::uint32_t bytes = byte_permute(word, 0, Half == 0 ? 0x4140 : 0x4342);
  return bytes | (bytes & 0x00800080U) * 0x1FE;
#endif
}

/// `*target = max(*target, value)`, for non-negative values. Atomic on the GPU.
BITLANE_HOST_DEVICE void atomic_max(float* target, float value) {
#ifdef __CUDA_ARCH__
  if (value > __ldcg(target)) atomicMax(reinterpret_cast<int*>(target), __float_as_int(value));
#else
  *target = std::max(*target, value);
#endif
}

/// Returns 1 / (1 + 2^x), with an error of a few ULPs.
BITLANE_HOST_DEVICE float reciprocal_of_one_plus_exp2(float x) {
#ifdef __CUDA_ARCH__
  float power;
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0F + power));
  return result;
#else
  return 1.0F / (1.0F + std::exp2(x));
#endif
}

/// Returns 1 / x, correctly rounded if `x` and the result are normal numbers. It omits the range
/// check that a division performs.
BITLANE_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(estimate, fmaf(-x, estimate, 1.0F), estimate);
#else
  return 1.0F / x;
#endif
}

/// Correctly rounded division of many values by one divisor whose reciprocal is a normal number.
/// Multiplying by the reciprocal alone would perturb exact rounding ties, which 16-bit inputs often
/// produce.
class Divisor {
 public:
  BITLANE_HOST_DEVICE explicit Divisor(float value)
      : value_(value), reciprocal_(reciprocal(value)) {}

  [[nodiscard]] BITLANE_HOST_DEVICE float divide(float numerator) const {
    const float estimate = numerator * reciprocal_;
    // Subtracting the excess, instead of adding the remainder, preserves the sign of -0.
    const float excess = fmaf(estimate, value_, -numerator);
    return fmaf(-excess, reciprocal_, estimate);
  }

 private:
  float value_;
  float reciprocal_;
};

}  // namespace bitlane::arch
