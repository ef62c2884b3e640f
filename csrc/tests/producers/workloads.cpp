#include <algorithm>
#include <cmath>
#include <numeric>

#include "bitlane/core/integers.h"
#include "bitlane/producers.h"
#include "tests/harness/random.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

using formats::BFloat16;
using formats::E4M3;

enum class Operation : std::uint8_t { kQuantize, kGated, kRmsNorm, kLayerNorm, kChannelNorm };
constexpr const char* kOperationNames[] = {"quantize", "gated_activation", "rms_norm", "layer_norm",
                                           "channel_norm"};

struct ProducerSize {
  Operation operation;
  bool to_fp4;  ///< True selects NVFP4 with linear scales, and false selects block FP8.
  std::int64_t rows;
  std::int64_t width;

  [[nodiscard]] bool is_video() const { return operation == Operation::kChannelNorm; }
  [[nodiscard]] std::int64_t block_size() const { return to_fp4 ? 16 : 128; }
  [[nodiscard]] Extents input_shape() const {
    if (is_video()) return {1, width, 1, 1, rows};
    return {rows, operation == Operation::kGated ? 2 * width : width};
  }
  [[nodiscard]] Extents get_output_shape(std::int64_t columns) const {
    return is_video() ? Extents{1, 1, 1, rows, columns} : Extents{rows, columns};
  }
};

double silu(double value) { return value / (1 + std::exp(-value)); }

class ProducerWorkload : public Workload {
 public:
  explicit ProducerWorkload(const ProducerSize& size)
      : size_(size),
        x_(DType::kBFloat16, size.input_shape(),
           make_random_values<BFloat16>(size.input_shape().product(), 0, 1)),
        weight_(DType::kBFloat16, {size.width}, make_random_values<BFloat16>(size.width, 1, 0.2F)),
        global_scale_(DType::kFloat32, {1}, std::vector{kGlobalScale}),
        codes_(size.to_fp4 ? DType::kUInt8 : DType::kFloat8E4M3,
               size.get_output_shape(size.width / (size.to_fp4 ? 2 : 1))),
        scales_(size.to_fp4 ? DType::kUInt8 : DType::kFloat32,
                size.get_output_shape(ceil_div(size.width, size.block_size()))) {}

  void run(Stream stream) const override {
    const OutputSpec out{{.data = codes_.view(),
                          .format = size_.to_fp4 ? Format::kNvfp4 : Format::kFp8Block,
                          .scales = scales_.view(),
                          .layout = ScaleLayout::kLinear},
                         size_.to_fp4 ? global_scale_.view() : GlobalScale{}};
    switch (size_.operation) {
      case Operation::kQuantize:
        return quantize(x_.view(), out, stream);
      case Operation::kGated:
        return gated_activation({x_.view()}, std::nullopt, Activation::kSilu, out, stream);
      case Operation::kChannelNorm:
        return channel_norm({.x = x_.view(), .weight = weight_.view(), .silu = true}, out, stream);
      default:
        norm({.x = x_.view(),
              .subtract_mean = size_.operation == Operation::kLayerNorm,
              .weight = weight_.view()},
             out, stream);
    }
  }

  /// The tolerance is half a ULP of the output format. It checks every row of a small output and a
  /// strided sample of a large one.
  [[nodiscard]] double compute_error_ratio() const override {
    const auto x = x_.download<BFloat16>();
    const auto weight = weight_.download<BFloat16>();
    const auto codes = codes_.download<E4M3>();
    const auto scale_bytes = scales_.download<E4M3>();
    double max_ratio = 0;
    for (std::int64_t row = 0; row < size_.rows; row += (size_.rows / 256) | 1) {
      const std::vector<double> expected = compute_expected_row(x, weight, row);
      for (std::int64_t column = 0; column < size_.width; ++column) {
        const std::int64_t block =
            row * ceil_div(size_.width, size_.block_size()) + column / size_.block_size();
        const std::int64_t index = row * size_.width + column;
        max_ratio = max_error(
            max_ratio,
            size_.to_fp4
                ? compute_fp4_error_ratio(codes[index / 2].bits >> (index % 2 * 4),
                                          scale_bytes[block], expected[column])
                : compute_fp8_error_ratio(codes[index], &scale_bytes[4 * block], expected[column]));
      }
    }
    return max_ratio;
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override {
    return {&x_, &weight_, &global_scale_};
  }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override {
    return {&codes_, &scales_};
  }

 private:
  static constexpr float kGlobalScale = 0x1p-7F;

  static double compute_fp4_error_ratio(int code, E4M3 scale, double expected) {
    constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const double ratio = expected / (widen(scale) * kGlobalScale);
    const double half_ulp =
        std::exp2(std::floor(std::log2(std::clamp(std::abs(ratio), 1.0, 4.0)))) / 4;
    return std::abs(((code & 8) != 0 ? -1 : 1) * kMagnitudes[code & 7] - ratio) / (half_ulp + 1e-4);
  }

  static double compute_fp8_error_ratio(E4M3 code, const void* scale_bytes, double expected) {
    const double ratio = expected / *static_cast<const float*>(scale_bytes);
    return std::abs(widen(code) - ratio) /
           (std::max(std::abs(ratio) / 16, 0x1p-10) + 448 * 0x1p-18);
  }

  [[nodiscard]] std::vector<double> compute_expected_row(const std::vector<BFloat16>& x,
                                                         const std::vector<BFloat16>& weight,
                                                         std::int64_t row) const {
    const auto [operation, to_fp4, rows, width] = size_;
    std::vector<double> values(width);
    for (std::int64_t column = 0; column < width; ++column) {
      const BFloat16* element =
          &x[size_.is_video() ? column * rows + row : row * size_.input_shape()[-1] + column];
      values[column] = operation == Operation::kGated
                           ? silu(widen(*element)) * widen(element[width])
                           : widen(*element);
    }
    if (operation < Operation::kRmsNorm) return values;

    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    for (double& value : values) value -= operation == Operation::kLayerNorm ? sum / width : 0;
    const double sum_squares =
        std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    for (std::int64_t column = 0; column < width; ++column) {
      values[column] *= widen(weight[column]) / std::sqrt(sum_squares / width + 1e-6);
      if (size_.is_video()) values[column] = silu(values[column]);
    }
    return values;
  }

  ProducerSize size_;
  GpuTensor x_;
  GpuTensor weight_;
  GpuTensor global_scale_;
  GpuTensor codes_;
  GpuTensor scales_;
};

WorkloadCase make_producer_case(const ProducerSize& size) {
  return {str_cat(kOperationNames[static_cast<int>(size.operation)], " to ",
                  size.to_fp4 ? "nvfp4" : "fp8_block", ", ", size.rows, " x ", size.width),
          [size] { return std::make_unique<ProducerWorkload>(size); }};
}

}  // namespace

Suite make_family_suite() {
  using enum Operation;
  return {.family = "producers",
          .test_cases = {make_producer_case({kQuantize, false, 37, 208}),
                         make_producer_case({kGated, true, 10, 2880}),
                         make_producer_case({kRmsNorm, false, 70, 1152}),
                         make_producer_case({kLayerNorm, true, 70, 768}),
                         make_producer_case({kChannelNorm, true, 100, 96})},
          .benchmark_cases = {make_producer_case({kQuantize, false, 32768, 4096}),
                              make_producer_case({kGated, true, 16384, 4096}),
                              make_producer_case({kRmsNorm, true, 32768, 4096}),
                              make_producer_case({kLayerNorm, true, 32768, 4096}),
                              make_producer_case({kChannelNorm, true, 460800, 256}),
                              make_producer_case({kRmsNorm, true, 10, 2048})}};
}

}  // namespace bitlane::harness
