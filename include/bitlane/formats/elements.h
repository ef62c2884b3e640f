// The element types. Each is a storage type that converts two values at a time, as the hardware
// does, with the first value in the low bits of a `Pair`. Host and device results are bitwise
// identical.
#pragma once

#include <cstdint>

#include "bitlane/arch/math.h"
#include "bitlane/core/macros.h"
#include "bitlane/formats/minifloat.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace bitlane::formats {

struct FloatPair {
  float first;
  float second;
};

struct Float32 {
  float bits;
  using Pair = FloatPair;

  BITLANE_HOST_DEVICE static Pair pack(float first, float second) { return {first, second}; }
  BITLANE_HOST_DEVICE static FloatPair unpack(Pair pair) { return pair; }
};

struct Float16 {
  std::uint16_t bits;
  using Pair = std::uint32_t;
  using Software = Minifloat<5, 10, true>;

  BITLANE_HOST_DEVICE static Pair pack(float first, float second) {
#ifdef __CUDA_ARCH__
    return bit_cast<Pair>(static_cast<__half2_raw>(__floats2half2_rn(first, second)));
#else
    return Software::encode(first) | Software::encode(second) << 16;
#endif
  }

  BITLANE_HOST_DEVICE static FloatPair unpack(Pair pair) {
#ifdef __CUDA_ARCH__
    const float2 values = __half22float2(bit_cast<__half2_raw>(pair));
    return {values.x, values.y};
#else
    return {Software::decode(pair), Software::decode(pair >> 16)};
#endif
  }

  BITLANE_HOST_DEVICE static Pair multiply(Pair left, Pair right) {
#ifdef __CUDA_ARCH__
    Pair product;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
    return product;
#else
    return pack(unpack(left).first * unpack(right).first,
                unpack(left).second * unpack(right).second);
#endif
  }
};

struct BFloat16 {
  std::uint16_t bits;
  using Pair = std::uint32_t;
  using Software = Minifloat<8, 7, true>;

  BITLANE_HOST_DEVICE static Pair pack(float first, float second) {
#ifdef __CUDA_ARCH__
    return bit_cast<Pair>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(first, second)));
#else
    return Software::encode(first) | Software::encode(second) << 16;
#endif
  }

  BITLANE_HOST_DEVICE static FloatPair unpack(Pair pair) {
    return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000U)};
  }

  BITLANE_HOST_DEVICE static Pair multiply(Pair left, Pair right) {
#ifdef __CUDA_ARCH__
    return from_native(__hmul2_rn(to_native(left), to_native(right)));
#else
    return pack(unpack(left).first * unpack(right).first,
                unpack(left).second * unpack(right).second);
#endif
  }

  BITLANE_HOST_DEVICE static Pair subtract(Pair left, Pair right) {
#ifdef __CUDA_ARCH__
    return from_native(__hsub2_rn(to_native(left), to_native(right)));
#else
    return pack(unpack(left).first - unpack(right).first,
                unpack(left).second - unpack(right).second);
#endif
  }

#ifdef __CUDACC__
  BITLANE_DEVICE static __nv_bfloat162 to_native(Pair pair) {
    return reinterpret_cast<const __nv_bfloat162&>(pair);
  }
  BITLANE_DEVICE static Pair from_native(const __nv_bfloat162& pair) {
    return reinterpret_cast<const Pair&>(pair);
  }
#endif
};

/// FP8 E4M3FN. Conversion saturates at 448, and preserves NaN.
struct E4M3 {
  std::uint8_t bits;
  using Pair = std::uint16_t;
  using Software = Minifloat<4, 3, false>;
  static constexpr float kMax = 448.0F;

  BITLANE_HOST_DEVICE static Pair pack(float first, float second) {
#ifdef __CUDA_ARCH__
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
    return static_cast<Pair>(Software::encode(first) | Software::encode(second) << 8);
#endif
  }

  BITLANE_HOST_DEVICE static Float16::Pair to_float16(Pair pair) {
#ifdef __CUDA_ARCH__
    return bit_cast<Float16::Pair>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
#else
    return Float16::pack(Software::decode(pair), Software::decode(pair >> 8));
#endif
  }

  BITLANE_HOST_DEVICE static FloatPair unpack(Pair pair) {
    return Float16::unpack(to_float16(pair));
  }

  /// The four codes of a word as fp16, each divided by `kWidenedRescaleFactor`. `pairs[0]` holds
  /// codes 0 and 1, and `pairs[1]` holds codes 2 and 3.
  struct Widened {
    Float16::Pair pairs[2];
  };
  static constexpr float kWidenedRescaleFactor = 256;

  /// Widens the four `codes` to fp16 with bit operations instead of a conversion instruction. The
  /// result is exact, except that a NaN code is treated as magnitude 480.
  BITLANE_HOST_DEVICE static Widened widen_to_float16(std::uint32_t codes) {
    constexpr std::uint32_t kSignsAndMagnitudes = 0xBF80BF80U;
    return {{arch::extend_bytes<0>(codes) << 7 & kSignsAndMagnitudes,
             arch::extend_bytes<1>(codes) << 7 & kSignsAndMagnitudes}};
  }

  /// Detects whether any code in a sequence of words is NaN, with two instructions per word.
  class NanDetector {
   public:
    /// Adds 1 to each byte of `codes`. Only a NaN code carries into its sign bit.
    BITLANE_HOST_DEVICE void update(std::uint32_t codes) {
      flipped_bits_ |= codes ^ (codes + 0x01010101U);
    }
    [[nodiscard]] BITLANE_HOST_DEVICE bool has_nan() const {
      return (flipped_bits_ & 0x80808080U) != 0;
    }

   private:
    std::uint32_t flipped_bits_ = 0;
  };
};

/// Converts one fp32 `value` to `Element`, which must be narrower than fp32.
template <class Element>
BITLANE_HOST_DEVICE Element narrow(float value) {
  return {static_cast<decltype(Element::bits)>(Element::pack(value, 0.0F))};
}

template <class Element>
BITLANE_HOST_DEVICE float widen(Element element) {
  return Element::unpack(element.bits).first;
}

}  // namespace bitlane::formats
