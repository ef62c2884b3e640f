#include <gtest/gtest.h>

#include <algorithm>

#include "gemm/dense/variants.h"

namespace bitlane::gemm {
namespace {

constexpr Gpu kAda{0, 89, 128, 99 * 1024, 72 << 20};

MultistageKernelConfig select_ada_config(const MultistageWork& work) {
  return select_kernel_config(kDenseVariants, Family::get_by_name("gemm"), work, kAda);
}

TEST(Heuristics, RespectsSharedMemoryLimit) {
  const MultistageKernelConfig kernel_config = select_ada_config({8192, 8192, 16384});
  EXPECT_LE(kDenseVariants.at(kernel_config.variant).tile_config.shared_bytes(),
            kAda.shared_bytes_per_block);
  EXPECT_EQ(kernel_config.splits, 1);
}

TEST(Heuristics, SelectsSplitKForLargeKAndFewTiles) {
  EXPECT_GT(select_ada_config({64, 128, 65536}).splits, 8);
}

TEST(Heuristics, SelectsFusedEpilogueForQuantizedOutput) {
  const MultistageKernelConfig kernel_config =
      select_ada_config({.rows = 4, .columns = 64, .k_bytes = 64, .quantizes = true});
  EXPECT_TRUE(kDenseVariants.at(kernel_config.variant).tile_config.quantizes);
}

}  // namespace
}  // namespace bitlane::gemm
