// Verifies on the host the arguments that the blockwise adapter passes to CUTLASS, by reading them
// through CUTLASS's own types.
#include <gtest/gtest.h>

#include <vector>

#include "bitlane/gemm/cutlass/default_blockwise.cuh"
#include "bitlane/gemm/cutlass/group_tables.cuh"
#include "gemm/blockwise/variants.h"
#include "gemm/cutlass_arch.cuh"

namespace bitlane::gemm::collective {
namespace {

template <Backend Kind>
void check_layouts() {
  using Factory = DefaultBlockwise<ArchTagFor<Kind>, formats::BFloat16,
                                   BlockwiseVariants::kTable.get_tile_config(Kind)>;
  constexpr int kGroup = 2;
  constexpr int kFirstRow = 131;
  constexpr int kRows = 37;
  std::vector<std::uint8_t> memory(1 << 20);
  const auto* scales = reinterpret_cast<const float*>(memory.data());
  Problem problem{};
  problem.shape = {.m = 200, .n = 128, .parts = 2, .k = 384, .groups = 3};
  problem.a = {memory.data(), 400};
  problem.b = {memory.data(), 432};
  problem.epilogue_params.output.data = {memory.data(), 264};
  problem.a_scale = {scales, 11, 3, 1};
  problem.b_scale = {scales, 17, 3, 1};

  std::vector<char> workspace(1 << 16);
  Arena arena(workspace.data());
  const GroupTables<Factory> tables(arena, problem.shape.groups);
  tables.set_group(problem, kGroup, kFirstRow, kRows);
  const auto arguments = tables.make_arguments({0, 0, 132, 0, 0});
  const auto& mainloop_arguments = arguments.mainloop;
  EXPECT_TRUE(arguments.problem_shape.problem_shapes[kGroup] == cute::make_shape(kRows, 256, 384));

  const auto get_address = [&](const auto& base_pointers, const auto& strides, int row,
                               int column) -> const void* {
    return base_pointers[kGroup] + cute::crd2idx(cute::make_coord(row, column, 0),
                                                 cute::make_shape(256, 384, 1), strides[kGroup]);
  };
  for (int k = 0; k < problem.shape.k; k += 7) {
    for (int row = 0; row < kRows; ++row) {
      ASSERT_EQ(get_address(mainloop_arguments.ptr_A, mainloop_arguments.dA, row, k),
                &memory[(kFirstRow + row) * 400 + k]);
      ASSERT_EQ(
          mainloop_arguments.ptr_SFA[kGroup] + mainloop_arguments.layout_SFA[kGroup](row, k, 0),
          scales + kGroup * 11 + (kFirstRow + row) * 3 + k / 128);
      ASSERT_EQ(get_address(arguments.epilogue.ptr_D, arguments.epilogue.dD, row, k % 256),
                &memory[2 * ((kFirstRow + row) * 264 + k % 256)]);
    }
    for (int column = 0; column < 256; ++column) {
      ASSERT_EQ(get_address(mainloop_arguments.ptr_B, mainloop_arguments.dB, column, k),
                &memory[(kGroup * 256 + column) * 432 + k]);
      ASSERT_EQ(
          mainloop_arguments.ptr_SFB[kGroup] + mainloop_arguments.layout_SFB[kGroup](column, k, 0),
          scales + kGroup * 17 + column / 128 * 3 + k / 128);
    }
  }

  // CUTLASS's `can_implement` checks the problem shapes only if it also has a host copy of them.
  auto host_arguments = arguments;
  host_arguments.problem_shape = {1, arguments.problem_shape.problem_shapes + kGroup,
                                  arguments.problem_shape.problem_shapes + kGroup};
  EXPECT_TRUE(Factory::Kernel::can_implement(host_arguments));
  EXPECT_LE(Factory::Kernel::SharedStorageSize, (Kind == Backend::kCutlass120 ? 99 : 227) * 1024);
}

TEST(BlockwiseCollective, LayoutsOnSm90) { check_layouts<Backend::kCutlass90>(); }
TEST(BlockwiseCollective, LayoutsOnSm100) { check_layouts<Backend::kCutlass100>(); }
TEST(BlockwiseCollective, LayoutsOnSm120) { check_layouts<Backend::kCutlass120>(); }

}  // namespace
}  // namespace bitlane::gemm::collective
