#include <gtest/gtest.h>

#include <algorithm>

#include "conv/variants.h"

namespace bitlane::conv {
namespace {

gemm::MultistageTileConfig select_a100_tile_config(std::int64_t channels, std::int64_t filters) {
  const gemm::MultistageWork work{.rows = 400000,
                                  .columns = filters,
                                  .k_bytes = 2 * channels,
                                  .filter_tap_count = 27,
                                  .splits = 1};
  const Family& family = Family::get_by_name("conv");
  return kVariants
      .at(select_kernel_config(kVariants, family, work, {0, 80, 108, 163 * 1024, 40 << 20}).variant)
      .tile_config;
}

TEST(Heuristics, AvoidsChannelPadding) {
  EXPECT_EQ(select_a100_tile_config(96, 128).tile_k_bytes, 64);
}
TEST(Heuristics, AvoidsFilterPadding) { EXPECT_EQ(select_a100_tile_config(128, 64).n, 64); }

}  // namespace
}  // namespace bitlane::conv
