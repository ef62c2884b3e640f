// Verifies every variant of a family, on each of its workloads.
#include <gtest/gtest.h>

#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/core/variants.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

/// Parameters of `delayed_copy_kernel`, which triggers the PDL launch of its dependent kernel
/// immediately and writes that kernel's inputs about 100 us later.
struct DelayedCopyParams {
  static constexpr int kMaxCopies = 8;
  const std::uint32_t* sources[kMaxCopies];
  std::uint32_t* destinations[kMaxCopies];
  std::size_t word_counts[kMaxCopies];
};

__global__ void delayed_copy_kernel(const __grid_constant__ DelayedCopyParams copies) {
  arch::pdl_launch_dependents();
  constexpr long long kDelayCycles = 200000;
  for (const long long start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (std::size_t word = threadIdx.x; word < copies.word_counts[blockIdx.x]; word += blockDim.x) {
    copies.destinations[blockIdx.x][word] = copies.sources[blockIdx.x][word];
  }
}

class EveryVariant : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const std::string unsupported_reason = find_obstacle(suite_.family, 0);
    if (!unsupported_reason.empty()) GTEST_SKIP() << "needs a GPU: " << unsupported_reason;
    if (!can_run(suite_.family, GetParam(), 0)) GTEST_SKIP() << "this GPU cannot run the variant";
    force_variant(suite_.family, GetParam());
  }

  void TearDown() override { force_variant(suite_.family, std::nullopt); }

  /// Returns the test cases that the forced variant supports, and fails the test if there are none.
  std::vector<WorkloadCase> get_supported_cases() const {
    std::vector<WorkloadCase> supported_cases;
    for (const WorkloadCase& test_case : suite_.test_cases) {
      try {
        test_case.make()->run(nullptr);
        supported_cases.push_back(test_case);
      } catch (const UnsupportedProblemError&) {
        continue;
      }
    }
    EXPECT_FALSE(supported_cases.empty());
    return supported_cases;
  }

  Suite suite_ = make_family_suite();
};

TEST_P(EveryVariant, MatchesReference) {
  for (const WorkloadCase& test_case : get_supported_cases()) {
    const auto workload = test_case.make();
    workload->poison_outputs();
    workload->run(nullptr);
    EXPECT_LE(workload->compute_error_ratio(), 1.0) << test_case.name;
  }
}

TEST_P(EveryVariant, WaitsForPreviousKernelWithEarlyPdlTrigger) {
  constexpr int kRounds = 1000;
  const std::vector<WorkloadCase> cases = get_supported_cases();
  for (const WorkloadCase& test_case : cases) {
    const auto workload = test_case.make();
    const auto reference = test_case.make();
    const auto inputs = workload->get_inputs();
    DelayedCopyParams copies{};
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      copies.sources[index] =
          static_cast<std::uint32_t*>(reference->get_inputs()[index]->view().data);
      copies.destinations[index] = static_cast<std::uint32_t*>(inputs[index]->view().data);
      copies.word_counts[index] = inputs[index]->bytes() / sizeof(std::uint32_t);
    }
    reference->run(nullptr);
    ASSERT_LE(reference->compute_error_ratio(), 1.0) << test_case.name;
    const auto expected = reference->get_outputs()[0]->download<std::uint8_t>();

    for (std::size_t round = 0; round < kRounds / cases.size() + 1; ++round) {
      for (const GpuTensor* input : inputs) cudaMemsetAsync(input->view().data, 0, input->bytes());
      delayed_copy_kernel<<<inputs.size(), 1024>>>(copies);
      workload->run(nullptr);
      ASSERT_TRUE(workload->get_outputs()[0]->download<std::uint8_t>() == expected)
          << test_case.name << ", round " << round;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Family, EveryVariant,
                         testing::Range(0, count_variants(make_family_suite().family)));

}  // namespace
}  // namespace bitlane::harness
