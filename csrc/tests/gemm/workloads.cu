#include <cutlass/gemm/device/gemm.h>
#include <cutlass/util/reference/device/gemm.h>

#include <type_traits>

#include "bitlane/dense_gemm.h"
#include "tests/harness/against_cutlass.cuh"

namespace bitlane::harness {
namespace {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr float kAlpha = 0.75F;

template <class Native>
class DenseGemmWorkload : public Workload {
  static constexpr bool kIsFloat32 = std::is_same_v<Native, float>;
  static constexpr DType kType = kIsFloat32 ? DType::kFloat32 : DType::kFloat16;
  using Element = std::conditional_t<kIsFloat32, formats::Float32, formats::Float16>;
  using HostElement = std::conditional_t<kIsFloat32, float, Element>;

  /// The baseline uses the tile shapes and stage count of CUTLASS's TF32 example, or for fp16 those
  /// of its convolution example.
  static constexpr int kTileK = kIsFloat32 ? 16 : 64;
  using BaselineGemm = cutlass::gemm::device::Gemm<
      Native, RowMajor, Native, ColumnMajor, Native, RowMajor, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, kTileK>,
      GemmShape<64, 64, kTileK>, GemmShape<16, 8, kIsFloat32 ? 8 : 16>,
      cutlass::epilogue::thread::LinearCombination<Native, 16 / sizeof(Native), float, float>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, kIsFloat32 ? 4 : 3>;

 public:
  DenseGemmWorkload(GemmCoord size, int splits)
      : size_(size),
        splits_(splits),
        a_(kType, {size.m(), size.k()}, make_random_values<HostElement>(size.mk().product(), 0, 1)),
        b_(kType, {size.n(), size.k()},
           make_random_values<HostElement>(size.nk().product(), 0,
                                           1 / std::sqrt(static_cast<float>(size.k())))),
        out_(kType, {size.m(), size.n()}),
        partials_(DType::kFloat32, {std::max(splits, 4), size.m(), size.n()}) {}

  void run(Stream stream) const override {
    dense_gemm({.a = a_.view(),
                .b = b_.view(),
                .out = {{out_.view()}},
                .alpha = kAlpha,
                .splits = splits_ > 0 ? std::optional(splits_) : std::nullopt,
                .scratch =
                    [&](std::size_t bytes) {
                      return bytes <= partials_.bytes() ? partials_.view().data : nullptr;
                    }},
               stream);
  }

  [[nodiscard]] const char* get_baseline_name() const override {
    return "CUTLASS's example configuration";
  }

  void run_baseline(Stream stream) const override {
    const cutlass::TensorRef<Native, RowMajor> out(get_data_pointer<Native>(out_), size_.n());
    check_status(BaselineGemm()({size_, a(), b(), out, out, {kAlpha, 0}}, nullptr, stream));
  }

  [[nodiscard]] double compute_error_ratio() const override {
    const GpuTensor reference(DType::kFloat32, out_.view().shape);
    arch::check_cuda(cudaMemset(reference.view().data, 0, reference.bytes()), "filling memory");
    cutlass::reference::device::Gemm<Native, RowMajor, Native, ColumnMajor, float, RowMajor, float,
                                     float>()(size_, kAlpha, a(), b(), 0,
                                              {get_data_pointer<float>(reference), size_.n()});
    return compare_with_reference<Element>(out_, reference);
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override { return {&a_, &b_}; }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override { return {&out_}; }
  [[nodiscard]] double count_flops() const override {
    return 2.0 * size_.m() * size_.n() * size_.k();
  }

 private:
  [[nodiscard]] cutlass::TensorRef<Native, RowMajor> a() const {
    return {get_data_pointer<Native>(a_), size_.k()};
  }
  [[nodiscard]] cutlass::TensorRef<Native, ColumnMajor> b() const {
    return {get_data_pointer<Native>(b_), size_.k()};
  }

  GemmCoord size_;
  int splits_;  ///< The split-K factor. 0 lets the heuristic select it.
  GpuTensor a_;
  GpuTensor b_;
  GpuTensor out_;
  GpuTensor partials_;
};

template <class Native>
WorkloadCase make_gemm_case(int m, int n, int k, int splits = 0) {
  return {str_cat(std::is_same_v<Native, float> ? "TF32" : "fp16", ", M ", m, ", N ", n, ", K ", k),
          [=] { return std::make_unique<DenseGemmWorkload<Native>>(GemmCoord(m, n, k), splits); }};
}

}  // namespace

Suite make_family_suite() {
  using cutlass::half_t;
  return {.family = "gemm",
          .test_cases = {make_gemm_case<float>(200, 144, 100, 1),
                         make_gemm_case<half_t>(130, 272, 520, 1),
                         make_gemm_case<half_t>(7, 48, 1048, 3)},
          .benchmark_cases = {
              make_gemm_case<float>(5120, 4096, 4096), make_gemm_case<half_t>(4096, 4096, 4096),
              make_gemm_case<half_t>(4096, 8192, 8192), make_gemm_case<half_t>(2048, 2048, 512)}};
}

}  // namespace bitlane::harness
