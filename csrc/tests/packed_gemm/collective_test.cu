// Tests the NVFP4 adapter on the host. A loop emulates CUTLASS's kernel: it receives only that
// kernel's arguments, and reads them through CUTLASS's own layouts and numeric types.
#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "bitlane/gemm/cutlass/default_nvfp4.cuh"
#include "bitlane/producers.h"
#include "gemm/cutlass_arch.cuh"
#include "gemm/mixed_input/variants.h"
#include "gemm/validation.h"
#include "tests/harness/random.h"

namespace bitlane::gemm::collective {
namespace {

constexpr int kM = 131;
constexpr int kN = 2 * 136;
constexpr int kK = 192;

template <class Arguments>
void emulate_cutlass_kernel(const Arguments& arguments) {
  const auto [rows, columns, k, batch] = arguments.problem_shape;
  const auto& mainloop_arguments = arguments.mainloop;
  const auto& epilogue_arguments = arguments.epilogue.thread;
  const auto a =
      cute::make_tensor(cute::recast_ptr<cutlass::float_e2m1_t>(mainloop_arguments.ptr_A),
                        cute::make_shape(rows, k, batch), mainloop_arguments.dA);
  const auto b =
      cute::make_tensor(cute::recast_ptr<cutlass::float_e2m1_t>(mainloop_arguments.ptr_B),
                        cute::make_shape(columns, k, batch), mainloop_arguments.dB);
  const auto a_scales =
      cute::make_tensor(mainloop_arguments.ptr_SFA, mainloop_arguments.layout_SFA);
  const auto b_scales =
      cute::make_tensor(mainloop_arguments.ptr_SFB, mainloop_arguments.layout_SFB);
  auto out = cute::make_tensor(const_cast<cutlass::half_t*>(arguments.epilogue.ptr_D),
                               cute::make_shape(rows, columns, batch), arguments.epilogue.dD);
  const auto dequantize_element = [](const auto& codes, const auto& scales, int row, int k_index) {
    return static_cast<float>(codes(row, k_index, 0).get()) *
           static_cast<float>(scales(row, k_index, 0));
  };
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      float sum = 0;
      for (int k_index = 0; k_index < k; ++k_index)
        sum += dequantize_element(a, a_scales, row, k_index) *
               dequantize_element(b, b_scales, column, k_index);
      out(row, column, 0) = cutlass::half_t(*epilogue_arguments.op_0.scalar_ptrs[0] *
                                                *epilogue_arguments.op_0.scalar_ptrs[1] * sum +
                                            epilogue_arguments.op_2.ptr_row[column]);
    }
  }
}

class Nvfp4Collective : public testing::Test {
 protected:
  TensorView allocate_tensor(DType dtype, const Extents& shape) {
    return TensorView::dense(memory_.emplace_back(shape.product() * size_of(dtype)).data(), dtype,
                             Device{}, shape);
  }

  template <class Element>
  TensorView make_random_tensor(DType dtype, const Extents& shape) {
    const TensorView view = allocate_tensor(dtype, shape);
    std::ranges::copy(harness::make_random_values<Element>(shape.product(), 0, 1),
                      static_cast<Element*>(view.data));
    return view;
  }

  /// Tests a gated weight with a workspace that holds only 128 output columns of it per launch.
  template <Backend Kind>
  void check_gemm() {
    using Factory = DefaultNvfp4<ArchTagFor<Kind>, formats::Float16,
                                 MixedInputVariants::kTable.get_tile_config(Kind)>;
    const Activations x{
        allocate_tensor(DType::kUInt8, {kM, kK}).columns(16, kK / 2), Format::kNvfp4,
        allocate_tensor(DType::kUInt8, {formats::Fp4Scales::get_swizzled_size(kM, kK / 16)}),
        allocate_tensor(DType::kFloat32, {1})};
    quantize(make_random_tensor<float>(DType::kFloat32, {kM, kK}), {x, DynamicScale{}}, nullptr);
    const Weight weight{allocate_tensor(DType::kUInt8, {kN, kK / 2}),
                        allocate_tensor(DType::kUInt8, {kN, kK / 16}), true, Format::kNvfp4,
                        allocate_tensor(DType::kFloat32, {2})};
    quantize_weight(make_random_tensor<float>(DType::kFloat32, {kN, kK}), weight, nullptr);
    const Weight repacked_weight{allocate_tensor(DType::kUInt8, shape_in_cells({kN, kK}, true)),
                                 std::nullopt,
                                 true,
                                 Format::kNvfp4,
                                 weight.global_scale,
                                 false,
                                 MatrixShape{kN, kK}};
    reorder(weight, repacked_weight, nullptr);
    const TensorView bias = make_random_tensor<formats::Float16>(DType::kFloat16, {kN});
    const TensorView out = allocate_tensor(DType::kFloat16, {kM, kN + 8}).columns(8, kN);

    const Plan plan =
        make_plan(LinearArguments{.x = x, .weight = repacked_weight, .out = {{out}}, .bias = bias});
    ASSERT_EQ(get_nvfp4_collective_unsupported_reason(plan), nullptr);
    constexpr std::size_t kMaxBytes = 20000;
    const auto workspace_allocator = [&](std::size_t bytes) {
      EXPECT_LE(bytes, kMaxBytes);
      return allocate_tensor(DType::kUInt8, {static_cast<std::int64_t>(bytes)}).data;
    };
    int launch_count = 0;
    for_each_nvfp4_subproblem(
        plan, workspace_allocator, kMaxBytes, nullptr, [&](const Nvfp4Problem& piece) {
          const auto arguments = Factory::make_arguments(piece, {0, 0, 132, 0, 0});
          EXPECT_TRUE(Factory::Kernel::can_implement(arguments));
          EXPECT_EQ(Factory::Kernel::get_workspace_size(arguments), 0);
          emulate_cutlass_kernel(arguments);
          ++launch_count;
        });
    EXPECT_EQ(launch_count, 4);
    EXPECT_LE(Factory::Kernel::SharedStorageSize, (Kind == Backend::kCutlass120 ? 99 : 227) * 1024);
    compare_with_reference(x, weight, bias, out);
  }

  void compare_with_reference(const Activations& x, const Weight& weight, const TensorView& bias,
                              const TensorView& out) {
    const TensorView a = allocate_tensor(DType::kFloat32, {kM, kK});
    const TensorView b = allocate_tensor(DType::kFloat32, {kN, kK});
    dequantize(x, a, nullptr);
    dequantize(weight, b, nullptr);
    for (int row = 0; row < kM; ++row) {
      for (int column = 0; column < kN; ++column) {
        double expected = widen(static_cast<formats::Float16*>(bias.data)[column]);
        for (int k_index = 0; k_index < kK; ++k_index) {
          expected += double{static_cast<float*>(a.data)[row * kK + k_index]} *
                      static_cast<float*>(b.data)[column * kK + k_index];
        }
        const float actual =
            widen(static_cast<formats::Float16*>(out.data)[row * out.strides[0] + column]);
        ASSERT_NEAR(actual, expected, 0x1p-11 * std::abs(expected) + 1e-4) << row << ", " << column;
      }
    }
  }

 private:
  std::deque<std::vector<std::uint8_t>> memory_;
};

TEST_F(Nvfp4Collective, MatchesReferenceOnSm100) { check_gemm<Backend::kCutlass100>(); }
TEST_F(Nvfp4Collective, MatchesReferenceOnSm120) { check_gemm<Backend::kCutlass120>(); }

}  // namespace
}  // namespace bitlane::gemm::collective
