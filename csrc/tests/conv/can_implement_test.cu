#include <gmock/gmock.h>

#include "bitlane/conv/kernel/default_conv_fprop.cuh"
#include "bitlane/gemm/device/multistage_gemm.cuh"
#include "conv/variants.h"

namespace bitlane::conv {
namespace {

using testing::HasSubstr;

template <int Variant>
const char* get_unsupported_reason(int channels, int filters, int shared_kilobytes = 99) {
  using Factory = kernel::DefaultConvFprop<cutlass::arch::Sm80, formats::Float16, 2,
                                           kVariants[Variant].tile_config>;
  using Operator = gemm::device::MultistageGemm<typename Factory::Kernel>;
  typename Operator::Arguments arguments{};
  arguments.problem.channels = channels;
  arguments.epilogue_params.columns = filters;
  arguments.gpu.shared_bytes_per_block = shared_kilobytes * 1024;
  return Operator::can_implement(arguments);
}

TEST(CanImplement, AcceptsAlignedChannels) { EXPECT_EQ(get_unsupported_reason<0>(24, 8), nullptr); }

TEST(CanImplement, ReturnsUnsupportedReason) {
  EXPECT_THAT(get_unsupported_reason<0>(3, 8), HasSubstr("channels in multiples of 128 bits"));
  EXPECT_THAT(get_unsupported_reason<0>(8, 4), HasSubstr("the output's channels"));
  EXPECT_THAT(get_unsupported_reason<0>(8, 8, 64), HasSubstr("too little shared memory"));
}

}  // namespace
}  // namespace bitlane::conv
