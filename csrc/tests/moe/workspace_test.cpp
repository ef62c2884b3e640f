#include <gmock/gmock.h>

#include "bitlane/moe.h"

namespace bitlane {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(MoeWorkspaceSize, GrowsWithTokensTimesTopK) {
  for (const Format format : {Format::kFp8Block, Format::kNvfp4}) {
    const std::size_t bytes = moe_scratch_bytes({8192, 8, 128, 2048, 768, format});
    EXPECT_GT(bytes, std::size_t{8192} * 8 * 2048 * 2);
    EXPECT_LE(moe_scratch_bytes({81920, 8, 128, 2048, 768, format}), 10 * bytes);
  }
}

TEST(MoeWorkspaceSize, IsMonotonicInTokenCount) {
  std::size_t previous_bytes = 0;
  for (int tokens = 0; tokens < 70000; tokens += 100) {
    const std::size_t bytes = moe_scratch_bytes({tokens, 8, 128, 2048, 768, Format::kNvfp4, true});
    ASSERT_GE(bytes, previous_bytes) << tokens << " tokens";
    previous_bytes = bytes;
  }
}

TEST(MoeWorkspaceSize, GrowsByFourBytesPerExpert) {
  const auto get_workspace_size = [](int experts) {
    return moe_scratch_bytes({16, 8, experts, 2048, 768, Format::kFp8Block});
  };
  EXPECT_EQ(get_workspace_size(1024) - get_workspace_size(64), 4 * (1024 - 64));
}

TEST(MoeWorkspaceSize, RejectsTokenCountAboveLimit) {
  const auto query_oversized_batch = [] {
    moe_scratch_bytes({1 << 22, 8, 128, 2048, 768, Format::kNvfp4});
  };
  EXPECT_THAT(query_oversized_batch,
              ThrowsMessage<ArgumentError>(HasSubstr("from 0 to 2097152, got 4194304")));
}

}  // namespace
}  // namespace bitlane
