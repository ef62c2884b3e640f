#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/conv/kernel/default_conv3d_fprop.h>
#include <cutlass/util/reference/device/convolution.h>

// This header must follow those above: it uses the problem size types without including them.
#include <cutlass/conv/device/implicit_gemm_convolution.h>

#include <type_traits>

#include "bitlane/conv.h"
#include "tests/harness/against_cutlass.cuh"

namespace bitlane::harness {
namespace {

using cutlass::half_t;
using cutlass::gemm::GemmShape;
using formats::Float16;

/// The filter has 3 taps along each spatial axis, and the padding equals the dilation.
struct ConvShape {
  int batch;
  int frames;  ///< 0 selects a 2D convolution.
  int height;
  int width;
  int channels;
  int filters;
  int stride = 1;
  int dilation = 1;

  [[nodiscard]] int get_output_extent(int input) const { return (input - 1) / stride + 1; }
};

/// Template arguments for `DefaultConv2dFprop` and `DefaultConv3dFprop`, with the tile shapes and
/// stage count of CUTLASS's convolution example.
// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define EXAMPLE_CONFIGURATION                                                                    \
  half_t, Layout, half_t, Layout, half_t, Layout, float, cutlass::arch::OpClassTensorOp,         \
      cutlass::arch::Sm80, GemmShape<128, 128, 64>, GemmShape<64, 64, 64>, GemmShape<16, 8, 16>, \
      cutlass::epilogue::thread::LinearCombination<half_t, 8, float, float>,                     \
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3,                           \
      cutlass::arch::OpMultiplyAdd

template <int Rank>
class ConvWorkload : public Workload {
  using Layout =
      std::conditional_t<Rank == 2, cutlass::layout::TensorNHWC, cutlass::layout::TensorNDHWC>;
  using BaselineConv = cutlass::conv::device::ImplicitGemmConvolution<typename std::conditional_t<
      Rank == 2, cutlass::conv::kernel::DefaultConv2dFprop<EXAMPLE_CONFIGURATION>,
      cutlass::conv::kernel::DefaultConv3dFprop<EXAMPLE_CONFIGURATION>>::Kernel>;
  static constexpr int kFilterTaps = Rank == 2 ? 9 : 27;

 public:
  explicit ConvWorkload(const ConvShape& size)
      : size_(size),
        x_(make_random_tensor(
            make_extents(size.batch, size.frames, size.height, size.width, size.channels), 1)),
        filters_(make_random_tensor(make_extents(size.filters, 3, 3, 3, size.channels),
                                    kFilterTaps * size.channels)),
        out_(DType::kFloat16, make_extents(size.batch, size.get_output_extent(size.frames),
                                           size.get_output_extent(size.height),
                                           size.get_output_extent(size.width), size.filters)) {}

  void run(Stream stream) const override {
    const ConvSizes dilation{size_.dilation, size_.dilation, size_.dilation};
    (Rank == 2 ? conv2d : conv3d)(
        {.x = {x_.view()},
         .weight = {.codes = filters_.view(), .scales = {}, .format = Format::kUnquantized},
         .out = out_.view(),
         .stride = {size_.stride, size_.stride, size_.stride},
         .padding = dilation,
         .dilation = dilation},
        stream);
  }

  [[nodiscard]] const char* get_baseline_name() const override {
    return "CUTLASS's example configuration";
  }

  void run_baseline(Stream stream) const override {
    const auto out = make_tensor_ref<half_t>(out_, make_problem_size().output_extent());
    check_status(
        BaselineConv()({make_problem_size(), x(), filters(), out, out, {1, 0}}, nullptr, stream));
  }

  [[nodiscard]] double compute_error_ratio() const override {
    const GpuTensor reference(DType::kFloat32, out_.view().shape);
    const auto out = make_tensor_ref<float>(reference, make_problem_size().output_extent());
    if constexpr (Rank == 2) {
      check_status(cutlass::reference::device::Conv2dFprop<half_t, Layout, half_t, Layout, float,
                                                           Layout, float>(
          make_problem_size(), x(), filters(), out, out, 1, 0));
    } else {
      check_status(cutlass::reference::device::Conv3dFprop<half_t, Layout, half_t, Layout, float,
                                                           Layout, float>(
          make_problem_size(), x(), filters(), out, out, 1, 0));
    }
    return compare_with_reference<Float16>(out_, reference);
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override {
    return {&x_, &filters_};
  }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override { return {&out_}; }
  [[nodiscard]] double count_flops() const override {
    return 2.0 * static_cast<double>(out_.view().shape.product()) * kFilterTaps * size_.channels;
  }

 private:
  static Extents make_extents(int outer, int frames, int height, int width, int channels) {
    return Rank == 2 ? Extents{outer, height, width, channels}
                     : Extents{outer, frames, height, width, channels};
  }

  static GpuTensor make_random_tensor(const Extents& shape, int fan_in) {
    return {
        DType::kFloat16, shape,
        make_random_values<Float16>(shape.product(), 0, 1 / std::sqrt(static_cast<float>(fan_in)))};
  }

  template <class Native, class Extent>
  static cutlass::TensorRef<Native, Layout> make_tensor_ref(const GpuTensor& tensor,
                                                            Extent extent) {
    return {get_data_pointer<Native>(tensor), Layout::packed(extent)};
  }
  [[nodiscard]] auto x() const {
    return make_tensor_ref<half_t>(x_, make_problem_size().activation_extent());
  }
  [[nodiscard]] auto filters() const {
    return make_tensor_ref<half_t>(filters_, make_problem_size().filter_extent());
  }

  [[nodiscard]] typename BaselineConv::UnderlyingKernel::ConvProblemSize make_problem_size() const {
    constexpr auto kMode = cutlass::conv::Mode::kCrossCorrelation;
    const auto [n, d, h, w, c, k, stride, dilation] = size_;
    if constexpr (Rank == 2) {
      return {n,
              h,
              w,
              c,
              k,
              3,
              3,
              size_.get_output_extent(h),
              size_.get_output_extent(w),
              dilation,
              dilation,
              stride,
              stride,
              dilation,
              dilation,
              kMode};
    } else {
      return {n,
              d,
              h,
              w,
              c,
              k,
              3,
              3,
              3,
              size_.get_output_extent(d),
              size_.get_output_extent(h),
              size_.get_output_extent(w),
              dilation,
              dilation,
              dilation,
              stride,
              stride,
              stride,
              dilation,
              dilation,
              dilation,
              kMode};
    }
  }

  ConvShape size_;
  GpuTensor x_;
  GpuTensor filters_;
  GpuTensor out_;
};

WorkloadCase make_conv_case(const ConvShape& size) {
  const std::string frames = size.frames > 0 ? str_cat(size.frames, 'x') : "";
  return {str_cat(size.batch, " x ", frames, size.height, 'x', size.width, ", C ", size.channels,
                  ", K ", size.filters),
          [=]() -> std::unique_ptr<Workload> {
            if (size.frames == 0) return std::make_unique<ConvWorkload<2>>(size);
            return std::make_unique<ConvWorkload<3>>(size);
          }};
}

}  // namespace

Suite make_family_suite() {
  return {.family = "conv",
          .test_cases = {make_conv_case({2, 0, 13, 11, 72, 40}),
                         make_conv_case({1, 0, 23, 17, 8, 136, 2, 3}),
                         make_conv_case({2, 5, 9, 7, 40, 24}),
                         make_conv_case({1, 7, 8, 9, 16, 264, 2, 2})},
          .benchmark_cases = {make_conv_case({32, 0, 56, 56, 256, 256}),
                              make_conv_case({1, 0, 256, 256, 512, 512}),
                              make_conv_case({1, 4, 120, 208, 384, 384}),
                              make_conv_case({1, 4, 240, 416, 96, 96})}};
}

}  // namespace bitlane::harness
