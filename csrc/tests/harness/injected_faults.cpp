// An LD_PRELOAD library that corrupts the result of a native kernel, to test that the self-check
// detects it. The environment variable PLANTED_FAULT selects the fault: "gemm" or "encoder".
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "gemm/blockwise/collective.h"
#include "producers/variants.h"

namespace bitlane {
namespace {

bool is_fault_enabled(std::string_view fault) {
  const char* enabled_fault = std::getenv("PLANTED_FAULT");  // NOLINT(concurrency-mt-unsafe)
  return enabled_fault != nullptr && enabled_fault == fault;
}

/// Returns the library's definition of the symbol that `interposer` overrides.
template <class Function>
Function* find_original_function(Function* interposer) {
  Dl_info symbol{};
  dladdr(reinterpret_cast<void*>(interposer), &symbol);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol.dli_sname));
}

}  // namespace

/// The "gemm" fault makes every group use the weight scales of group 0.
template <>
const int* gemm::launch_blockwise_collective<gemm::Backend::kCutlass90>(const Plan& plan,
                                                                        const Gpu& gpu,
                                                                        Arena& arena,
                                                                        Stream stream) {
  Plan corrupted_plan = plan;
  if (is_fault_enabled("gemm")) corrupted_plan.problem.b_scale.group_stride = 0;
  return find_original_function(launch_blockwise_collective<Backend::kCutlass90>)(
      corrupted_plan, gpu, arena, stream);
}

/// The "encoder" fault slightly increases the global scale, so that the native conversion rounds
/// ties toward zero.
void producers::launch(const ElementwisePlan& plan, const ProducerLaunchContext& launch_context) {
  ElementwisePlan corrupted_plan = plan;
  if (is_fault_enabled("encoder") && plan.output.is_native) {
    corrupted_plan.output.global_scale.constant *= 1 + 0x1p-20F;
  }
  find_original_function<void(const ElementwisePlan&, const ProducerLaunchContext&)>(launch)(
      corrupted_plan, launch_context);
}

}  // namespace bitlane
