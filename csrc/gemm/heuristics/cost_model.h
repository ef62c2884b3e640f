#pragma once

#include "gemm/heuristics/heuristics.h"

namespace bitlane::gemm {

struct CostEstimate {
  KernelConfig kernel_config;
  double ns;
};

/// Returns the launch configuration and the estimated run time of variant `variant_index`, which
/// must not be a CUTLASS variant.
CostEstimate estimate_cost(const VariantTable& table, int variant_index, const Plan& plan,
                           const Gpu& gpu);

}  // namespace bitlane::gemm
