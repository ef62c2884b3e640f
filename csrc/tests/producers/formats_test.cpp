#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "bitlane/formats/elements.h"

namespace bitlane::formats {
namespace {

template <class Element>
class HostConversion : public testing::Test {};
using Elements = testing::Types<E4M3, Float16, BFloat16>;
TYPED_TEST_SUITE(HostConversion, Elements);

TYPED_TEST(HostConversion, RoundTripsEveryCodeAndRoundsTiesToEven) {
  using Format = typename TypeParam::Software;
  for (std::uint32_t code = 0; code < Format::kOverflow; ++code) {
    const float value = Format::decode(code);
    ASSERT_EQ(Format::encode(value), code);
    ASSERT_EQ(Format::encode(-value), code | Format::kSign);
    const float next = Format::decode(code + 1);
    if (std::isinf(next)) break;
    const float tie = value + (next - value) / 2;
    ASSERT_EQ(Format::encode(tie), code + code % 2);
    ASSERT_EQ(Format::encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(Format::encode(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_TRUE(std::isnan(Format::decode(Format::encode(NAN))));
}

TEST(HostConversion16, OverflowGivesInfinity) {
  EXPECT_EQ(widen(narrow<Float16>(65519.0F)), 65504.0F);
  EXPECT_EQ(widen(narrow<Float16>(65520.0F)), INFINITY);
  EXPECT_EQ(widen(Float16{0x0001}), 0x1p-24F);
}

TEST(HostConversion8, KnownValuesAndSaturation) {
  EXPECT_EQ(widen(E4M3{0x01}), 0x1p-9F);
  EXPECT_EQ(widen(E4M3{0x38}), 1.0F);
  EXPECT_EQ(widen(E4M3{0x7E}), 448.0F);
  EXPECT_EQ(narrow<E4M3>(480.0F).bits, 0x7E);
  EXPECT_EQ(narrow<E4M3>(-INFINITY).bits, 0xFE);
  EXPECT_EQ(narrow<E4M3>(NAN).bits, 0x7F);
}

TEST(Widening, ConvertsExactlyOrDetectsNanAtEveryByteIndex) {
  for (std::uint32_t code = 0; code < 256; ++code) {
    for (int byte_index = 0; byte_index < 4; ++byte_index) {
      const std::uint32_t word = (0xFE7EFEFEU & ~(0xFFU << 8 * byte_index)) | code
                                                                                  << 8 * byte_index;
      const float expected = E4M3::Software::decode(code);
      E4M3::NanDetector nan_detector;
      nan_detector.update(word);
      EXPECT_EQ(nan_detector.has_nan(), std::isnan(expected)) << code;
      if (std::isnan(expected)) continue;
      const FloatPair pair = Float16::unpack(E4M3::widen_to_float16(word).pairs[byte_index / 2]);
      EXPECT_EQ((byte_index % 2 == 0 ? pair.first : pair.second) * E4M3::kWidenedRescaleFactor,
                expected)
          << code;
    }
  }
}

}  // namespace
}  // namespace bitlane::formats
