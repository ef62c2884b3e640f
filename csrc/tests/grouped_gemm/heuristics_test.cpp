#include <gmock/gmock.h>

#include <algorithm>

#include "bitlane/core/error.h"
#include "gemm/blockwise/variants.h"
#include "runtime/self_check/sizes.h"

namespace bitlane::gemm {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Gpu kH100{0, 90, 132, 232448, 50 << 20};

TileConfig get_tile_config(const KernelConfig& kernel_config) {
  return BlockwiseVariants::kAll.at(kernel_config.variant).tile_config;
}

KernelConfig select_kernel_config(const Shape& shape, GroupedLayout grouped_layout,
                                  const Gpu& gpu) {
  Plan plan{};
  plan.problem.groups.kind = grouped_layout;
  plan.problem.shape = shape;
  return select_kernel_config(BlockwiseVariants::kTable, std::nullopt, plan, gpu, Backend::kSm90);
}

TEST(Heuristics, SelectsLargestTileForLargeGemm) {
  const KernelConfig kernel_config =
      select_kernel_config({32768, 4096, 1, 7168, 4}, GroupedLayout::kContiguous, kH100);
  EXPECT_EQ(get_tile_config(kernel_config).n, 256);
  EXPECT_EQ(kernel_config.launch_config.blocks, 132);
}

TEST(Heuristics, SelectsSwapABAndSplitKForSmallM) {
  const KernelConfig kernel_config =
      select_kernel_config({4, 1024, 1, 7168, 1}, GroupedLayout::kDense, kH100);
  EXPECT_TRUE(get_tile_config(kernel_config).swap_ab);
  EXPECT_GT(kernel_config.launch_config.cluster, 1);
}

TEST(Heuristics, GridSizeIsMultipleOfClusterSizeForAnySmCount) {
  for (const int sm_count : {1, 7, 78, 114, 132}) {
    for (const int rows : {1, 100, 5000, 1 << 30}) {
      const Gpu gpu{0, 90, sm_count, kH100.shared_bytes_per_block, kH100.l2_bytes};
      const LaunchConfig launch_config =
          select_kernel_config({rows, 16, 1, 8192, 3}, GroupedLayout::kOffsets, gpu).launch_config;
      EXPECT_GT(launch_config.blocks, 0);
      EXPECT_EQ(launch_config.blocks % launch_config.cluster, 0);
    }
  }
}

TEST(Heuristics, SelectsCutlassForAlignedLargeM) {
  Plan supported_plan{};
  supported_plan.problem.shape = self_check::kFp8Shape;
  supported_plan.problem.groups.kind = GroupedLayout::kContiguous;
  supported_plan.problem.a_scale = supported_plan.problem.b_scale = {nullptr, 0, 10, 1};
  for (const Backend backend : {Backend::kCutlass100, Backend::kCutlass120}) {
    const auto select_collective = [&](auto modify) {
      Plan plan = supported_plan;
      modify(plan.problem);
      const KernelConfig kernel_config =
          select_kernel_config(BlockwiseVariants::kTable, std::nullopt, plan, kH100, backend);
      EXPECT_EQ(BlockwiseVariants::kAll.at(kernel_config.variant).backend, Backend::kSm80);
      return kernel_config.collective;
    };
    EXPECT_EQ(select_collective([](Problem&) {}), BlockwiseVariants::kTable.find(backend));
    EXPECT_FALSE(select_collective([](Problem& problem) { problem.shape.m = 16; }));
    EXPECT_FALSE(select_collective([](Problem& problem) { problem.shape.n = 192; }));
    EXPECT_FALSE(select_collective([](Problem& problem) { problem.shape.k = 576; }));
    EXPECT_FALSE(
        select_collective([](Problem& problem) { problem.groups.kind = GroupedLayout::kRouted; }));
    EXPECT_FALSE(select_collective(
        [](Problem& problem) { problem.a_scale.k_tile_stride = problem.shape.m; }));
    EXPECT_FALSE(select_collective([](Problem& problem) { problem.a_scale.row_stride = 12; }));
    EXPECT_FALSE(
        select_collective([](Problem& problem) { problem.epilogue_params.bias.data = &problem; }));
  }
}

TEST(Heuristics, OmitsFallbackKernelAfterCutlassWithOffsets) {
  Plan plan{};
  plan.problem.shape = self_check::kFp8Shape;
  plan.problem.groups.kind = GroupedLayout::kOffsets;
  plan.problem.a_scale = plan.problem.b_scale = {nullptr, 0, 10, 1};
  const KernelConfig kernel_config = select_kernel_config(BlockwiseVariants::kTable, std::nullopt,
                                                          plan, kH100, Backend::kCutlass100);
  EXPECT_EQ(kernel_config.collective, BlockwiseVariants::kTable.find(Backend::kCutlass100));
  EXPECT_EQ(kernel_config.collective, kernel_config.variant);
}

TEST(Heuristics, EveryFamilySupportsEveryBlackwellArchitecture) {
  for (const Family* family : Family::get_registry()) {
    for (const int architecture : {100, 103, 110, 120, 121}) {
      const Gpu gpu{0, architecture, 20, 99 << 10, 32 << 20};
      EXPECT_TRUE(std::ranges::any_of(
          family->variants(), [&](const VariantInfo& variant) { return variant.can_run_on(gpu); }))
          << family->name() << architecture;
    }
  }
}

TEST(Heuristics, UnsupportedGpuErrorNamesArchitecture) {
  const Family& family = Family::get_by_name("grouped_gemm");
  const auto require_turing_support = [&] { family.require_support({0, 75, 40, 65536, 4 << 20}); };
  EXPECT_THAT(require_turing_support,
              ThrowsMessage<UnsupportedProblemError>(HasSubstr("unsupported GPU: cuda:0 is SM75")));
}

}  // namespace
}  // namespace bitlane::gemm
