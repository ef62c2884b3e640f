#include <algorithm>
#include <numeric>
#include <random>

#include "bitlane/core/integers.h"
#include "bitlane/moe.h"
#include "tests/harness/random.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

using formats::BFloat16;
using formats::E4M3;
using Values = std::vector<double>;
constexpr std::int64_t kBlock = 128;

/// Samples `size.top_k` distinct experts uniformly for each token.
std::vector<std::int32_t> make_random_expert_ids(const MoeSize& size) {
  std::mt19937 generator(size.tokens);
  std::vector<std::int32_t> experts(size.experts);
  std::ranges::iota(experts, 0);
  std::vector<std::int32_t> ids;
  for (std::int64_t token = 0; token < size.tokens; ++token) {
    std::ranges::shuffle(experts, generator);
    ids.insert(ids.end(), experts.begin(), experts.begin() + size.top_k);
  }
  return ids;
}

/// Quantizes `values` to block FP8 and dequantizes them, following the definition of the format.
Values round_trip_fp8_block(Values values) {
  for (auto block = values.begin(); block != values.end(); block += kBlock) {
    const double amax = std::abs(*std::max_element(
        block, block + kBlock, [](double a, double b) { return std::abs(a) < std::abs(b); }));
    const float scale = static_cast<float>(amax) / E4M3::kMax;
    std::for_each(block, block + kBlock, [&](double& value) {
      value = double{widen(formats::narrow<E4M3>(static_cast<float>(value) / scale))} * scale;
    });
  }
  return values;
}

/// Random block-FP8 expert weights, scaled so that inputs of magnitude about 1 give outputs of
/// magnitude about 1. `n` and `k` must be multiples of 128.
class ExpertWeights {
 public:
  ExpertWeights(std::int64_t count, std::int64_t n, std::int64_t k)
      : codes(DType::kFloat8E4M3, {count, n, k}, make_random_values<E4M3>(count * n * k, 0, 128)),
        scales(DType::kFloat32, {count, n / kBlock, k / kBlock},
               make_random_values<float>(count * n * k / kBlock / kBlock, get_mean_scale(k),
                                         get_mean_scale(k) / 5)) {}

  /// Returns a host function `(expert, row)` that multiplies `row` by the weight of `expert`.
  [[nodiscard]] auto make_host_gemv() const {
    return [n = codes.view().shape[1], k = codes.view().shape[2], codes = codes.download<E4M3>(),
            scales = scales.download<float>()](std::int64_t expert, const Values& row) {
      Values result(n);
      for (std::int64_t weight_row = expert * n; weight_row < (expert + 1) * n; ++weight_row) {
        for (std::int64_t index = 0; index < k; ++index) {
          result[weight_row % n] += row[index] * widen(codes[weight_row * k + index]) *
                                    scales[(weight_row / kBlock * k + index) / kBlock];
        }
      }
      return result;
    };
  }

  GpuTensor codes;
  GpuTensor scales;

 private:
  static float get_mean_scale(std::int64_t k) {
    return 1 / (128 * std::sqrt(static_cast<float>(k)));
  }
};

class MoeWorkload : public Workload {
 public:
  explicit MoeWorkload(const MoeSize& size)
      : size_(size),
        x_(DType::kBFloat16, {size.tokens, size.hidden},
           make_random_values<BFloat16>(size.tokens * size.hidden, 0, 1)),
        gate_up_(size.experts, 2 * size.intermediate, size.hidden),
        down_(size.experts, size.hidden, size.intermediate),
        ids_(DType::kInt32, {size.tokens, size.top_k}, make_random_expert_ids(size)),
        weights_(DType::kFloat32, {size.tokens, size.top_k},
                 make_random_values<float>(size.tokens * size.top_k, 0.5F, 0.1F)),
        out_(DType::kBFloat16, {size.tokens, size.hidden}),
        workspace_(DType::kUInt8, {static_cast<std::int64_t>(moe_scratch_bytes(size))}) {}

  void run(Stream stream) const override {
    moe({.x = {x_.view()},
         .gate_up = {gate_up_.codes.view(), gate_up_.scales.view(), true},
         .down = {down_.codes.view(), down_.scales.view()},
         .topk_ids = ids_.view(),
         .topk_weights = weights_.view(),
         .out = out_.view(),
         .workspace = workspace_.view()},
        stream);
  }

  /// Checks a strided sample of the tokens. The tolerance of each element is 1/8 of its row's RMS,
  /// which corresponds to one E4M3 ULP in every activation. The tolerance of the overall relative
  /// L2 error is 1e-2.
  [[nodiscard]] double compute_error_ratio() const override {
    constexpr std::int64_t kMaxTerms = 100'000'000;
    const auto x = x_.download<BFloat16>();
    const auto ids = ids_.download<std::int32_t>();
    const auto weights = weights_.download<float>();
    const auto out = out_.download<BFloat16>();
    const auto gate_up = gate_up_.make_host_gemv();
    const auto down = down_.make_host_gemv();
    const auto stride = static_cast<std::int64_t>(count_flops() / 2 / kMaxTerms) + 1;
    double max_ratio = 0;
    double squared_errors = 0;
    double sum_squares = 0;
    for (std::int64_t token = 0; token < size_.tokens; token += stride) {
      Values row(size_.hidden);
      for (std::int64_t index = 0; index < size_.hidden; ++index)
        row[index] = widen(x[token * size_.hidden + index]);
      Values expected(size_.hidden);
      for (auto expanded_row = token * size_.top_k; expanded_row < (token + 1) * size_.top_k;
           ++expanded_row) {
        const Values result =
            down(ids[expanded_row], round_trip_fp8_block(apply_swiglu(
                                        gate_up(ids[expanded_row], round_trip_fp8_block(row)))));
        for (std::int64_t index = 0; index < size_.hidden; ++index)
          expected[index] += weights[expanded_row] * result[index];
      }
      const double row_sum_squares =
          std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
      sum_squares += row_sum_squares;
      for (std::int64_t index = 0; index < size_.hidden; ++index) {
        const double error = std::abs(widen(out[token * size_.hidden + index]) - expected[index]);
        squared_errors += error * error;
        max_ratio = max_error(
            max_ratio, 8 * error / std::sqrt(row_sum_squares / static_cast<double>(size_.hidden)));
      }
    }
    return max_error(max_ratio, std::sqrt(squared_errors / sum_squares) / 1e-2);
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override {
    return {&x_, &gate_up_.codes, &gate_up_.scales, &down_.codes, &down_.scales, &ids_, &weights_};
  }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override { return {&out_}; }
  [[nodiscard]] double count_flops() const override {
    return 6.0 *
           static_cast<double>(size_.tokens * size_.top_k * size_.hidden * size_.intermediate);
  }

 private:
  static Values apply_swiglu(const Values& gate_up) {
    Values values(gate_up.size() / 2);
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] =
          gate_up[index] / (1 + std::exp(-gate_up[index])) * gate_up[values.size() + index];
    }
    return values;
  }

  MoeSize size_;
  GpuTensor x_;
  ExpertWeights gate_up_;
  ExpertWeights down_;
  GpuTensor ids_;
  GpuTensor weights_;
  GpuTensor out_;
  GpuTensor workspace_;
};

WorkloadCase make_moe_case(std::int64_t tokens, std::int64_t top_k, std::int64_t experts,
                           std::int64_t hidden, std::int64_t intermediate) {
  const MoeSize size{tokens, top_k, experts, hidden, intermediate, Format::kFp8Block};
  return {str_cat(tokens, " tokens, top ", top_k, " of ", experts, ", H ", hidden, ", I ",
                  intermediate),
          [=] { return std::make_unique<MoeWorkload>(size); }};
}

}  // namespace

Suite make_family_suite() {
  return {.family = "moe",
          .test_cases = {make_moe_case(3, 2, 3, 1024, 128), make_moe_case(70, 3, 5, 256, 256),
                         make_moe_case(300, 2, 2, 256, 128)},
          .benchmark_cases = {make_moe_case(128, 8, 128, 2048, 768),
                              make_moe_case(1024, 8, 128, 2048, 768),
                              make_moe_case(8192, 8, 128, 2048, 768)}};
}

}  // namespace bitlane::harness
