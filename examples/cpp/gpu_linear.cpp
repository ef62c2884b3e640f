// Quantizes a weight to NVFP4 and runs a W4A16 linear layer with bf16 activations, on GPU 0.
#include <bitlane/core/variants.h>
#include <bitlane/formats/elements.h>
#include <bitlane/gemm.h>
#include <bitlane/producers.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <random>
#include <vector>

namespace {

using bitlane::DType;
using bitlane::Extents;
using bitlane::Format;
using bitlane::TensorView;
using bitlane::formats::BFloat16;

constexpr int kM = 16;
constexpr int kN = 256;
constexpr int kK = 512;
constexpr bitlane::Device kGpu{0};
constexpr int kSkipExitCode = 77;

void check_cuda(cudaError_t status) {
  bitlane::require(status == cudaSuccess, cudaGetErrorString(status));
}

/// The caller owns all tensors and the workspace. This class frees its allocations when it is
/// destroyed.
class GpuMemory {
 public:
  void* allocate(std::size_t bytes) {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes));
    return allocations_.emplace_back(data, cudaFree).get();
  }

  TensorView allocate_tensor(DType dtype, const Extents& shape) {
    return TensorView::dense(allocate(shape.product() * size_of(dtype)), dtype, kGpu, shape);
  }

  TensorView make_random_tensor(const Extents& shape) {
    std::normal_distribution<float> normal;
    std::vector<BFloat16> values(shape.product());
    for (BFloat16& value : values) value = bitlane::formats::narrow<BFloat16>(normal(generator_));
    const TensorView tensor = allocate_tensor(DType::kBFloat16, shape);
    check_cuda(cudaMemcpy(tensor.data, values.data(), values.size() * sizeof(BFloat16),
                          cudaMemcpyHostToDevice));
    return tensor;
  }

 private:
  std::vector<std::shared_ptr<void>> allocations_;
  std::mt19937 generator_{std::random_device{}()};
};

/// Copies `tensor` to the host. The copy waits for the default stream, which runs all work in this
/// example.
std::vector<BFloat16> download(const TensorView& tensor) {
  std::vector<BFloat16> values(tensor.shape.product());
  check_cuda(cudaMemcpy(values.data(), tensor.data, values.size() * sizeof(BFloat16),
                        cudaMemcpyDeviceToHost));
  return values;
}

/// Returns the relative L2 error of `y` against `x @ w.T` computed in double precision.
double compute_relative_error(const TensorView& y, const TensorView& x, const TensorView& w) {
  const auto actual = download(y);
  const auto activations = download(x);
  const auto weights = download(w);
  double squared_error = 0;
  double sum_squares = 0;
  for (int m = 0; m < kM; ++m) {
    for (int n = 0; n < kN; ++n) {
      double expected = 0;
      for (int k = 0; k < kK; ++k)
        expected += widen(activations[m * kK + k]) * widen(weights[n * kK + k]);
      squared_error += std::pow(widen(actual[m * kN + n]) - expected, 2);
      sum_squares += expected * expected;
    }
  }
  return std::sqrt(squared_error / sum_squares);
}

void run() {
  GpuMemory memory;
  const TensorView x = memory.make_random_tensor({kM, kK});
  const TensorView w = memory.make_random_tensor({kN, kK});
  const TensorView y = memory.allocate_tensor(DType::kBFloat16, {kM, kN});

  // Once per weight: quantize it to the checkpoint layout, then repack it for the GEMM kernels.
  const bitlane::Weight quantized{.codes = memory.allocate_tensor(DType::kUInt8, {kN, kK / 2}),
                                  .scales = memory.allocate_tensor(DType::kUInt8, {kN, kK / 16}),
                                  .format = Format::kNvfp4,
                                  .global_scale = memory.allocate_tensor(DType::kFloat32, {1})};
  bitlane::quantize_weight(w, quantized, nullptr);
  const bitlane::Weight repacked{
      .codes = memory.allocate_tensor(DType::kUInt8, bitlane::shape_in_cells(w.shape, false)),
      .scales = std::nullopt,
      .format = Format::kNvfp4,
      .global_scale = quantized.global_scale,
      .in_cells = bitlane::MatrixShape{kN, kK}};
  bitlane::reorder(quantized, repacked, nullptr);

  bitlane::linear({.x = {x},
                   .weight = repacked,
                   .out = {{y}},
                   .scratch = [&](std::size_t bytes) { return memory.allocate(bytes); }},
                  nullptr);

  // `y` and `dequantized` are each rounded to bf16. Quantizing normally distributed weights to 4
  // bits causes a relative error of about 0.1.
  const TensorView dequantized = memory.allocate_tensor(DType::kBFloat16, w.shape);
  bitlane::dequantize(quantized, dequantized, nullptr);
  const double rounding_error = compute_relative_error(y, x, dequantized);
  const double quantization_error = compute_relative_error(y, x, w);
  std::cout << "NVFP4 linear on the GPU: relative error " << rounding_error
            << " against the quantized weight, and " << quantization_error
            << " against the original\n";
  bitlane::require(rounding_error < 0x1p-8 && quantization_error < 0.12,
                   "the relative error exceeds its tolerance");
}

}  // namespace

int main() try {
  if (const auto unsupported_reason = bitlane::find_obstacle("packed_gemm", kGpu.ordinal);
      !unsupported_reason.empty()) {
    std::cout << "Skipped: " << unsupported_reason << '\n';
    return kSkipExitCode;
  }
  run();
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
