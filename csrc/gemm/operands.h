// Builds a plan from validated operands, for every operator that runs a quantized GEMM.
#pragma once

#include "gemm/plan.h"
#include "validation/weight_checks.h"

namespace bitlane::gemm {

/// Returns a name for error messages, such as "rotated NVFP4".
const char* get_format_name(Format format, bool rotated);

/// Throws unless the format of `x` is compatible with that of `weight`.
void check_format_compatibility(const Activations& x, const Weight& weight);

inline void check_equal_k(const char* names, const Extents& a, const Extents& b) {
  require(a[-1] == b[-1], "the last dimensions of ", names, " must be equal, got shapes ", a,
          " and ", b);
}

/// Returns a plan without a group table. The caller still has to set its output and epilogue.
Plan make_gemm_plan(const Activations& x, const CheckedActivations& checked_x, const Weight& weight,
                    const CheckedWeight& checked_weight);

/// Sets `plan.epilogue`, and `plan.element` unless the activations determine it.
/// `plan.problem.epilogue_params` must already be set.
void select_epilogue(const Weight& weight, Plan& plan);

}  // namespace bitlane::gemm
