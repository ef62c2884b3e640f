#include <gtest/gtest.h>

#include "gemm/mixed_input/variants.h"
#include "runtime/self_check/sizes.h"

namespace bitlane::gemm {
namespace {

Plan make_test_plan(const Shape& shape) {
  Plan plan{};
  plan.problem.groups.kind = shape.groups > 1 ? GroupedLayout::kOffsets : GroupedLayout::kDense;
  plan.problem.shape = shape;
  return plan;
}

KernelConfig select_h100_config(const Plan& plan) {
  return select_kernel_config(MixedInputVariants::kTable, std::nullopt, plan,
                              {0, 90, 132, 232448, 50 << 20}, Backend::kSm90);
}

TileConfig get_tile_config(const Plan& plan) {
  return MixedInputVariants::kAll.at(select_h100_config(plan).variant).tile_config;
}

TEST(Heuristics, DecodeShapesFillGpuInSingleWave) {
  for (const int columns : {4096, 5120, 8192, 14336}) {
    const LaunchConfig launch_config =
        select_h100_config(make_test_plan({1, columns, 1, 8192, 1})).launch_config;
    EXPECT_TRUE(launch_config.single_wave && launch_config.single_pass) << columns;
    EXPECT_GE(launch_config.blocks, 80) << columns;
  }
}

TEST(Heuristics, TileMMatchesMeanGroupSize) {
  EXPECT_EQ(get_tile_config(make_test_plan({128 * 128, 1536, 1, 2048, 128})).m, 128);
}

TEST(Heuristics, TileNCoversScaleBlockForGatedFp8Output) {
  Plan plan = make_test_plan({1, 768, 2, 2048, 1});
  plan.problem.epilogue_params.gated = true;
  plan.problem.epilogue_params.output.encoding = producers::Encoding::kFp8Block;
  EXPECT_EQ(get_tile_config(plan).n, 256);
}

TEST(Heuristics, SelectsCutlassForDenseNvfp4LargeM) {
  alignas(16) std::array<char, 16> codes{};
  Plan supported_plan = make_test_plan(self_check::kNvfp4Shape);
  supported_plan.problem.mixed_input.a.codes = {codes.data(), 1024};
  supported_plan.problem.mixed_input.a.scales = formats::Fp4Scales::make_swizzled(codes.data(), 1);
  for (const Backend backend : {Backend::kCutlass100, Backend::kCutlass120}) {
    const auto select_collective = [&](auto modify) {
      Plan plan = supported_plan;
      modify(plan.problem, plan.epilogue);
      const KernelConfig kernel_config =
          select_kernel_config(MixedInputVariants::kTable, std::nullopt, plan,
                               {0, 120, 170, 99 << 10, 96 << 20}, backend);
      EXPECT_EQ(MixedInputVariants::kAll.at(kernel_config.variant).backend,
                kernel_config.collective ? backend : Backend::kSm80);
      return kernel_config.collective;
    };
    EXPECT_EQ(select_collective([](auto&, auto&) {}), MixedInputVariants::kTable.find(backend));
    EXPECT_FALSE(select_collective([](Problem& problem, auto&) { problem.shape.m = 16; }));
    EXPECT_FALSE(select_collective([](Problem& problem, auto&) { problem.shape.k = 480; }));
    EXPECT_FALSE(select_collective(
        [](Problem& problem, auto&) { problem.groups.kind = GroupedLayout::kOffsets; }));
    EXPECT_FALSE(
        select_collective([](Problem& problem, auto&) { problem.mixed_input.is_e0m3 = true; }));
    EXPECT_FALSE(select_collective([](Problem& problem, auto&) { problem.mixed_input.a = {}; }));
    EXPECT_FALSE(select_collective(
        [](Problem& problem, auto&) { problem.mixed_input.a.codes.stride += 8; }));
    EXPECT_FALSE(select_collective(
        [](Problem& problem, auto&) { problem.mixed_input.a.scales.row_shift = 0; }));
    EXPECT_FALSE(select_collective(
        [](auto&, EpilogueKind& epilogue) { epilogue = EpilogueKind::kGeneric; }));
  }
}

}  // namespace
}  // namespace bitlane::gemm
