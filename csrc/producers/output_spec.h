#pragma once

#include "bitlane/producers/output.h"
#include "bitlane/quantized.h"
#include "runtime/gpu_scope.h"
#include "validation/checks.h"

namespace bitlane::producers {

/// Validates `out` as the destination for values of `shape`, and adds its tensors to `operands`. An
/// unquantized output must have one of `unquantized_dtypes`.
Output check_output_spec(Operands& operands, const OutputSpec& out, const Extents& shape,
                         std::initializer_list<DType> unquantized_dtypes);

Encoding get_encoding(DType dtype);

/// Calls `run_pass()`. For a dynamic global scale, it first runs an extra pass in which `output`
/// only reduces the amax into the scale. `scope` is null on the CPU.
template <class RunPass>
void for_each_pass(Output& output, const GpuScope* scope, Stream stream, RunPass run_pass) {
  if (output.global_scale.dynamic) {
    const Output final_output = output;
    output.encoding = Encoding::kAmax;
    output.global_scale.source = nullptr;
    if (scope != nullptr) {
      scope->zero(output.global_scale.copy, sizeof(float), stream);
    } else {
      *output.global_scale.copy = 0;
    }
    run_pass();
    output = final_output;
  }
  run_pass();
}

}  // namespace bitlane::producers
