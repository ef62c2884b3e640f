// The entry points of the quantized GEMM families. A plan must have M > 0 and be for the CUDA
// device of `scope`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/heuristics/heuristics.h"
#include "runtime/gpu_scope.h"
#include "runtime/kernel_set.h"

namespace bitlane::gemm {

struct GemmFamily {
  const Family& family;
  const VariantTable& table;
  /// Launches the GEMM. It modifies `plan` when it quantizes, rotates or unpacks the activations.
  void (*run)(Plan& plan, const KernelConfig& kernel_config,
              const WorkspaceAllocator& workspace_allocator, const GpuScope& scope, Stream stream);

  /// Selects the kernel for `plan`, and sets `is_native` of its output, which selects the encoder.
  /// Throws if the build, the GPU or a forced variant cannot implement `plan`, or if the GPU failed
  /// its self-check.
  [[nodiscard]] KernelConfig select_kernel_config(Plan& plan, const Gpu& gpu, Stream stream) const {
    family.require_support(gpu);
    const bool is_native = uses_native_kernels(gpu, stream);
    plan.problem.epilogue_params.output.is_native = is_native;
    return gemm::select_kernel_config(table, family.get_forced_variant(gpu), plan, gpu,
                                      get_preferred_backend(gpu, is_native));
  }
};

extern const GemmFamily kBlockwiseFamily;
extern const GemmFamily kMixedInputFamily;

inline const GemmFamily& get_gemm_family(Format weight_format) {
  return is_4_bit(weight_format) ? kMixedInputFamily : kBlockwiseFamily;
}

/// Returns the maximum workspace size, in bytes, that the mixed-input family needs to rotate or
/// unpack up to `rows` activation rows of `k` elements.
std::size_t get_mixed_input_workspace_size(std::int64_t rows, std::int64_t k, bool gathered);

}  // namespace bitlane::gemm
