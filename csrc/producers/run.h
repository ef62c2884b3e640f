#pragma once

#include "bitlane/producers/cpu_kernels.h"
#include "producers/output_spec.h"
#include "producers/variants.h"
#include "runtime/family.h"
#include "runtime/gpu_scope.h"
#include "runtime/kernel_set.h"

namespace bitlane::producers {

/// Runs `plan`, which must have an `Output`, on `device`, where its tensors reside.
template <class Plan>
void run(Plan plan, Device device, Stream stream) {
  if (plan.rows == 0) return;
  if (!device.is_cuda()) {
    return for_each_pass(plan.output, nullptr, stream,
                         [&] { plan.to_params([](const auto& params) { run_on_host(params); }); });
  }
  const GpuScope scope(device);
  get_family().require_support(scope.gpu());
  if constexpr (BITLANE_KERNEL_SHARDS > 0) {
    const ProducerLaunchContext launch_context{select_variant(plan, scope.gpu()), scope.gpu(),
                                               stream};
    plan.output.is_native = uses_native_kernels(scope.gpu(), stream);
    for_each_pass(plan.output, &scope, stream, [&] { launch(plan, launch_context); });
  }
}

}  // namespace bitlane::producers
