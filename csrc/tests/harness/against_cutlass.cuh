// Helpers for the workloads that are verified against CUTLASS's reference kernels.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>

#include <cmath>

#include "tests/harness/random.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {

inline void check_status(cutlass::Status status) {
  require(status == cutlass::Status::kSuccess, "CUTLASS failed: ", cutlassGetStatusString(status));
}

template <class Native>
Native* get_data_pointer(const GpuTensor& tensor) {
  return static_cast<Native*>(tensor.view().data);
}

/// Returns the error of `result` divided by its tolerance, for an fp32 `reference` with values of
/// magnitude about 1. The mean absolute error against `reference` rounded to `Element` has a
/// tolerance of 1e-3. Each element has a tolerance of 2^-8 |reference| for its rounding, plus 5e-3.
template <class Element>
double compare_with_reference(const GpuTensor& result, const GpuTensor& reference) {
  const auto round_to_element = [](float number) {
    return Element::unpack(Element::pack(number, 0)).first;
  };
  const auto pairs = result.download<typename Element::Pair>();
  const auto expected = reference.download<float>();
  double max_ratio = 0;
  double error_sum = 0;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    const formats::FloatPair pair = Element::unpack(pairs[index / 2]);
    const double value = index % 2 == 0 ? pair.first : pair.second;
    error_sum += std::abs(value - round_to_element(expected[index]));
    max_ratio = max_error(
        max_ratio, std::abs(value - expected[index]) / (0x1p-8 * std::abs(expected[index]) + 5e-3));
  }
  return max_error(max_ratio, error_sum / static_cast<double>(expected.size()) / 1e-3);
}

}  // namespace bitlane::harness
