#include <array>
#include <cmath>
#include <random>

#include "bitlane/formats/fp4_scales.h"
#include "bitlane/gemm.h"
#include "bitlane/producers.h"
#include "tests/harness/gemm_reference.h"
#include "tests/harness/random.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

using formats::BFloat16;
using formats::E4M3;

/// A random NVFP4 matrix with scales in the linear layout. `operator[]` dequantizes one element,
/// following the definition of the format.
class Nvfp4Matrix {
 public:
  Nvfp4Matrix(std::int64_t rows, std::int64_t width)
      : codes(rows * width / 2), scales(make_random_values<E4M3>(rows * width / 16, 1, 0.2F)) {
    std::minstd_rand generator(rows);
    for (std::uint8_t& byte : codes) byte = generator() >> 8;
  }

  double operator[](std::int64_t index) const {
    constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int code = codes[index / 2] >> (index % 2 * 4) & 15;
    return (code < 8 ? 1 : -1) * kMagnitudes.at(code % 8) * widen(scales[index / 16]);
  }

  [[nodiscard]] std::vector<E4M3> make_swizzled_scales(std::int64_t rows) const {
    const std::int64_t blocks = std::ssize(scales) / rows;
    std::vector<E4M3> tiles(formats::Fp4Scales::get_swizzled_size(rows, blocks));
    const auto layout = formats::Fp4Scales::make_swizzled(tiles.data(), blocks);
    for (std::int64_t index = 0; index < std::ssize(scales); ++index)
      *layout.at(index / blocks, index % blocks) = scales[index];
    return tiles;
  }

  std::vector<std::uint8_t> codes;
  std::vector<E4M3> scales;
};

class MixedInputGemmWorkload : public Workload {
 public:
  MixedInputGemmWorkload(const GemmSize& size, bool has_fp4_activations)
      : size_(size),
        has_fp4_activations_(has_fp4_activations),
        activations_(size.rows(), size.k),
        weights_(size.groups * size.n, size.k),
        x_(has_fp4_activations
               ? GpuTensor(DType::kUInt8, {size.rows(), size.k / 2}, activations_.codes)
               : GpuTensor(DType::kBFloat16, {size.rows(), size.k},
                           make_random_values<BFloat16>(size.rows() * size.k, 0, 1))),
        x_scales_(DType::kUInt8, {formats::Fp4Scales::get_swizzled_size(size.rows(), size.k / 16)},
                  activations_.make_swizzled_scales(size.rows())),
        x_global_scale_(DType::kFloat32, {1}, std::vector{0.3F}),
        repacked_weight_(DType::kUInt8,
                         shape_in_cells(prepend_group_dimension({size.n, size.k}), false)),
        global_scales_(DType::kFloat32, prepend_group_dimension({1}),
                       make_random_values<float>(size.groups, 1, 0.2F)),
        offsets_(DType::kInt32, {size.groups}, size.make_offsets()),
        workspace_storage_(DType::kUInt8, {size.rows() + size.n, 2 * size.k + 4}),
        out_(DType::kBFloat16, {size.rows(), size.n}) {
    const GpuTensor codes(DType::kUInt8, prepend_group_dimension({size.n, size.k / 2}),
                          weights_.codes);
    const GpuTensor scales(DType::kUInt8, prepend_group_dimension({size.n, size.k / 16}),
                           weights_.scales);
    reorder({codes.view(), scales.view(), false, Format::kNvfp4}, get_weight(), nullptr);
    arch::check_cuda(cudaDeviceSynchronize(), "repacking weights");
  }

  void run(Stream stream) const override {
    const Activations fp4_activations{x_.view(), Format::kNvfp4, x_scales_.view(),
                                      x_global_scale_.view()};
    linear({.x = has_fp4_activations_ ? fp4_activations : Activations{x_.view()},
            .weight = get_weight(),
            .out = {{out_.view()}},
            .offsets = size_.groups > 1 ? std::optional(offsets_.view()) : std::nullopt,
            .scratch =
                [&](std::size_t bytes) { return workspace_storage_.get_workspace_pointer(bytes); }},
           stream);
  }

  [[nodiscard]] double compute_error_ratio() const override {
    const auto x = x_.download<BFloat16>();
    const auto global_scales = global_scales_.download<float>();
    const double x_scale = x_global_scale_.download<float>()[0];
    return compute_gemm_error_ratio(
        size_, out_, 0x1p-18, [&](auto row, auto group, auto column, auto k) {
          const std::int64_t index = row * size_.k + k;
          return (has_fp4_activations_ ? activations_[index] * x_scale : widen(x[index])) *
                 global_scales[group] * weights_[(group * size_.n + column) * size_.k + k];
        });
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override {
    std::vector<const GpuTensor*> tensors{&x_, &repacked_weight_, &global_scales_, &offsets_};
    if (has_fp4_activations_) tensors.insert(tensors.end(), {&x_scales_, &x_global_scale_});
    return tensors;
  }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override { return {&out_}; }
  [[nodiscard]] double count_flops() const override { return size_.count_flops(); }

 private:
  [[nodiscard]] Extents prepend_group_dimension(const Extents& shape) const {
    if (size_.groups == 1) return shape;
    return shape.rank() == 1 ? Extents{size_.groups, shape[0]}
                             : Extents{size_.groups, shape[0], shape[1]};
  }

  [[nodiscard]] Weight get_weight() const {
    return {.codes = repacked_weight_.view(),
            .scales = std::nullopt,
            .format = Format::kNvfp4,
            .global_scale = global_scales_.view(),
            .in_cells = MatrixShape{size_.n, size_.k}};
  }

  GemmSize size_;
  bool has_fp4_activations_;
  Nvfp4Matrix activations_;
  Nvfp4Matrix weights_;
  GpuTensor x_;
  GpuTensor x_scales_;
  GpuTensor x_global_scale_;
  GpuTensor repacked_weight_;
  GpuTensor global_scales_;
  GpuTensor offsets_;
  GpuTensor workspace_storage_;
  GpuTensor out_;
};

WorkloadCase make_gemm_case(const GemmSize& size, bool has_fp4_activations = false) {
  return {size.name() + (has_fp4_activations ? ", W4A4" : ""),
          [=] { return std::make_unique<MixedInputGemmWorkload>(size, has_fp4_activations); }};
}

}  // namespace

Suite make_family_suite() {
  return {
      .family = "packed_gemm",
      .test_cases = {make_gemm_case({1, 150, 264, 464}), make_gemm_case({3, 20, 144, 1088}, true),
                     make_gemm_case({1, 140, 136, 1088}, true), make_gemm_case({1, 3, 128, 2048})},
      .benchmark_cases = {make_gemm_case({1, 4096, 4096, 4096}),
                          make_gemm_case({1, 64, 14336, 4096}), make_gemm_case({1, 1, 14336, 4096}),
                          make_gemm_case({128, 8, 1536, 2048})}};
}

}  // namespace bitlane::harness
