// The problem size and the CPU reference that the quantized GEMM workloads share.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "bitlane/formats/elements.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {

struct GemmSize {
  std::int64_t groups;
  std::int64_t rows_per_group;
  std::int64_t n;
  std::int64_t k;

  [[nodiscard]] std::int64_t rows() const { return groups * rows_per_group; }
  [[nodiscard]] double count_flops() const { return 2.0 * static_cast<double>(rows() * n * k); }
  [[nodiscard]] std::string name() const {
    return str_cat(groups, " x ", rows_per_group, ", N ", n, ", K ", k);
  }

  [[nodiscard]] std::vector<std::int32_t> make_offsets() const {
    std::vector<std::int32_t> end_offsets;
    for (std::int64_t group = 1; group <= groups; ++group)
      end_offsets.push_back(group * rows_per_group);
    return end_offsets;
  }
};

/// Returns the maximum ratio of error to tolerance in the bf16 `result`. The expected value is the
/// sum of `term(row, group, column, k)` over `k`, in double precision. The tolerance is 2^-8
/// |expected| plus `accum_tolerance` times the sum of |term|. It checks every element of a small
/// result and a strided sample of a large one.
template <class Term>
double compute_gemm_error_ratio(const GemmSize& size, const GpuTensor& result,
                                double accum_tolerance, Term term) {
  constexpr std::int64_t kMaxTerms = 20'000'000;
  const auto out = result.download<formats::BFloat16>();
  double max_ratio = 0;
  for (std::int64_t index = 0; index < std::ssize(out);
       index += (std::ssize(out) * size.k / kMaxTerms) | 1) {
    const std::int64_t row = index / size.n;
    double expected = 0;
    double magnitude = 0;
    for (std::int64_t k = 0; k < size.k; ++k) {
      const double value = term(row, row / size.rows_per_group, index % size.n, k);
      expected += value;
      magnitude += std::abs(value);
    }
    const double bound = 0x1p-8 * std::abs(expected) + accum_tolerance * magnitude;
    max_ratio = max_error(max_ratio, std::abs(widen(out[index]) - expected) / bound);
  }
  return max_ratio;
}

}  // namespace bitlane::harness
