#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "bitlane/core/macros.h"

namespace bitlane::formats {

template <class To, class From>
BITLANE_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// Host conversions between fp32 and a narrower sign-exponent-mantissa format with subnormals. If
/// `HasInfinity`, overflow produces an infinity. Otherwise conversion saturates, and the largest
/// code is NaN.
template <int ExponentBits, int MantissaBits, bool HasInfinity>
struct Minifloat {
  static constexpr std::uint32_t kSign = 1U << (ExponentBits + MantissaBits);
  static constexpr std::uint32_t kNan = kSign - 1;
  static constexpr std::uint32_t kOverflow = HasInfinity ? kSign - (1U << MantissaBits) : kNan - 1;
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr std::uint32_t kRebias = (128U - (1U << (ExponentBits - 1))) << 23;
  static constexpr std::uint32_t kMinNormal = kRebias + (1U << 23);
  /// The bits of the fp32 power of two whose ULP equals the spacing of this format's subnormals.
  static constexpr std::uint32_t kSubnormalBias = kMinNormal + (kDroppedBits << 23);

  /// Rounds to nearest, ties to even.
  static std::uint32_t encode(float value) {
    if (std::isnan(value)) return kNan;
    const std::uint32_t sign = std::signbit(value) ? kSign : 0;
    const auto bits = bit_cast<std::uint32_t>(std::fabs(value));
    if (bits < kMinNormal) {
      const float biased = std::fabs(value) + bit_cast<float>(kSubnormalBias);
      return sign | (bit_cast<std::uint32_t>(biased) - kSubnormalBias);
    }
    const std::uint32_t rounding_bias =
        (1U << (kDroppedBits - 1)) - 1 + ((bits >> kDroppedBits) & 1);
    const std::uint32_t code = (bits - kRebias + rounding_bias) >> kDroppedBits;
    return sign | (code < kOverflow ? code : kOverflow);
  }

  static float decode(std::uint32_t code) {
    const std::uint32_t magnitude = code & kNan;
    if (magnitude > kOverflow) return NAN;
    float value = INFINITY;
    if (magnitude < (1U << MantissaBits)) {
      value = bit_cast<float>(kSubnormalBias + magnitude) - bit_cast<float>(kSubnormalBias);
    } else if (!HasInfinity || magnitude < kOverflow) {
      value = bit_cast<float>((magnitude << kDroppedBits) + kRebias);
    }
    return (code & kSign) != 0 ? -value : value;
  }
};

}  // namespace bitlane::formats
