// Tests the 4-bit format against NVIDIA's definitions. It needs the CUDA and CUTLASS headers, but
// no GPU.
#include <cuda_fp4.h>
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <vector>

#include "bitlane/formats/fp4.h"
#include "bitlane/formats/fp4_scales.h"

namespace bitlane::formats {
namespace {

TEST(Fp4Scales, SwizzleMatchesCutlassBlockScaleLayout) {
  for (const auto& [rows, width] : {std::pair{1, 16}, {128, 64}, {129, 464}, {300, 2880}}) {
    const auto layout =
        cutlass::detail::Sm1xxBlockScaledConfig<kFp4BlockSize>::tile_atom_to_shape_SFA(
            cute::make_shape(rows, 1, width, 1));
    std::vector<E4M3> bytes(Fp4Scales::get_swizzled_size(rows, width / kFp4BlockSize));
    ASSERT_EQ(bytes.size(), cute::size(cute::filter_zeros(layout)));
    const auto scales = Fp4Scales::make_swizzled(bytes.data(), width / kFp4BlockSize);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < width; column += kFp4BlockSize) {
        ASSERT_EQ(scales.at(row, column / kFp4BlockSize) - bytes.data(), layout(row, column, 0));
      }
    }
  }
}

/// `__nv_cvt_float_to_fp4` is CUDA's host implementation of the conversion instruction that
/// Blackwell uses instead of the software encoder.
TEST(E2M1, SoftwareEncoderMatchesConversionInstruction) {
  // The floats whose low 16 bits are zero include all rounding ties. Each is tested with its two
  // adjacent floats, and with both signs.
  for (std::uint32_t bits = 0x10000; bit_cast<float>(bits) < E2M1::kOverflow; bits += 0x10000) {
    float values[8] = {0.0F, -0.0F};
    for (std::uint32_t index = 2; index < 8; ++index)
      values[index] = bit_cast<float>((bits + index / 2 - 2) | index << 31);
    const std::uint32_t codes = E2M1::pack(values);
    for (int index = 0; index < 8; ++index) {
      ASSERT_EQ(codes >> (4 * index) & 15,
                __nv_cvt_float_to_fp4(values[index], __NV_E2M1, cudaRoundNearest))
          << values[index];
    }
  }
}

}  // namespace
}  // namespace bitlane::formats
