#pragma once

#include "bitlane/core/tensor.h"
#include "gemm/heuristics/multistage_heuristics.h"

namespace bitlane::gemm {

struct DensePlan {
  DType element;
  DenseOperands operands;
  MultistageEpilogueParams epilogue_params;
  bool quantizes;
};

void launch(const DensePlan& plan, MultistageKernelConfig kernel_config, void* workspace,
            const Gpu& gpu, Stream stream);

}  // namespace bitlane::gemm
