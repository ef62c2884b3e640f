#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bitlane/core/tensor.h"
#include "tests/harness/gpu_tensor.h"

namespace bitlane::harness {

/// One call of the C++ API, with its tensors and its reference implementation.
class Workload {
 public:
  Workload() = default;
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  virtual void run(Stream stream) const = 0;
  /// Returns the maximum error of the last run divided by the family's tolerance.
  [[nodiscard]] virtual double compute_error_ratio() const = 0;
  [[nodiscard]] virtual std::vector<const GpuTensor*> get_inputs() const = 0;
  [[nodiscard]] virtual std::vector<const GpuTensor*> get_outputs() const = 0;
  [[nodiscard]] virtual double count_flops() const { return 0; }

  /// Returns the name of the benchmark's baseline, which computes the same outputs with another
  /// library, or null if there is none.
  [[nodiscard]] virtual const char* get_baseline_name() const { return nullptr; }
  virtual void run_baseline(Stream /*stream*/) const {}

  /// Fills the outputs with NaN, so that an unwritten element fails verification.
  void poison_outputs() const {
    for (const GpuTensor* output : get_outputs()) {
      arch::check_cuda(cudaMemset(output->view().data, 0xFF, output->bytes()), "filling memory");
    }
  }
};

/// Returns the maximum of `current_max` and `error`. A NaN `error` counts as infinity.
inline double max_error(double current_max, double error) {
  return std::isnan(error) ? HUGE_VAL : std::max(current_max, error);
}

struct WorkloadCase {
  std::string name;
  std::function<std::unique_ptr<Workload>()> make;
};

/// The cases of a family's test and benchmark programs. csrc/tests/<family>/workloads.cpp or
/// workloads.cu defines them in `make_family_suite`.
struct Suite {
  const char* family;
  std::vector<WorkloadCase> test_cases;
  std::vector<WorkloadCase> benchmark_cases;
};
Suite make_family_suite();

}  // namespace bitlane::harness
