// Runs RMSNorm on a bf16 input with fused quantization to block FP8, on the CPU.
#include <bitlane/formats/elements.h>
#include <bitlane/producers.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

namespace {

using bitlane::DType;
using bitlane::TensorView;
using bitlane::formats::BFloat16;
using bitlane::formats::E4M3;

constexpr int kRows = 4;
constexpr int kWidth = 512;
constexpr int kBlock = 128;  // The number of elements that share one scale.
constexpr float kEps = 1e-6F;
constexpr bitlane::Device kCpu{};

void run() {
  std::mt19937 generator(std::random_device{}());
  std::normal_distribution<float> normal(0, 3);
  std::vector<BFloat16> x(kRows * kWidth);
  for (BFloat16& value : x) value = bitlane::formats::narrow<BFloat16>(normal(generator));

  // The caller owns all memory, and bitlane takes views of it.
  std::vector<E4M3> codes(x.size());
  std::vector<float> scales(x.size() / kBlock);
  const bitlane::Activations quantized{
      .data = TensorView::dense(codes.data(), DType::kFloat8E4M3, kCpu, {kRows, kWidth}),
      .format = bitlane::Format::kFp8Block,
      .scales = TensorView::dense(scales.data(), DType::kFloat32, kCpu, {kRows, kWidth / kBlock})};
  const TensorView input = TensorView::dense(x.data(), DType::kBFloat16, kCpu, {kRows, kWidth});
  bitlane::norm({.x = input, .eps = kEps}, {.tensor = quantized}, nullptr);

  for (int row_begin = 0; row_begin < kRows * kWidth; row_begin += kWidth) {
    double sum_squares = 0;
    for (int index = row_begin; index < row_begin + kWidth; ++index)
      sum_squares += std::pow(widen(x[index]), 2);
    for (int index = row_begin; index < row_begin + kWidth; ++index) {
      const double expected = widen(x[index]) / std::sqrt(sum_squares / kWidth + kEps);
      const double actual = widen(codes[index]) * scales[index / kBlock];
      // E4M3 has 3 mantissa bits, so the relative rounding error is at most 1/16.
      bitlane::require(std::abs(actual - expected) <= std::abs(expected) / 16 + 1e-4, "element ",
                       index, " is ", actual, ", not ", expected);
    }
  }
  std::cout << "RMSNorm to block FP8 on the CPU: all " << x.size() << " values are correct\n";
}

}  // namespace

int main() try {
  run();
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
