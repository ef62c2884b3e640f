#pragma once

#include "bitlane/conv.h"
#include "bitlane/conv/problem.h"
#include "bitlane/gemm/multistage.h"
#include "runtime/gpu_scope.h"

namespace bitlane::conv {

/// A validated convolution call. If `ConvArguments::previous` is set, the input extent of `problem`
/// includes those frames.
struct Plan {
  int rank;
  DType element;
  Problem problem;
  gemm::MultistageEpilogueParams epilogue_params;
};

Plan make_plan(const ConvArguments& arguments, int rank);

/// Returns a view of batch item `item` that keeps the batch axis, with size 1. 4-bit scales must
/// have the linear layout if `batch` has more than one item.
Activations get_batch_item(const Activations& batch, std::int64_t item);

/// Dequantizes 4-bit operands, and concatenates `previous` and `x`, into the workspace. Updates the
/// operand pointers of `plan` accordingly.
void stage_operands(const ConvArguments& arguments, Plan& plan, const GpuScope& scope,
                    Stream stream);

void launch(const Plan& plan, int variant, const Gpu& gpu, Stream stream);

}  // namespace bitlane::conv
