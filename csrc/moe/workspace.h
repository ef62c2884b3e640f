#pragma once

#include "bitlane/core/arena.h"
#include "bitlane/moe.h"
#include "bitlane/moe/params.h"

namespace bitlane::moe_layer {

/// The buffers in the workspace of the MoE layer.
struct WorkspaceBuffers {
  Routing routing;
  /// The quantized or rotated `x`. With rotated weights, it is reused for the rotated
  /// `activations`.
  char* prepared;
  float* prepared_scales;
  /// The output of the gate and up GEMM, with one row for each expanded row.
  char* activations;
  float* activation_scales;
  /// The output of the down GEMM. Until that GEMM runs, it holds the scattered tokens, if any.
  char* results;
};

/// Allocates the buffers from `arena`. `size` must be one that `moe_scratch_bytes` accepts.
WorkspaceBuffers allocate_buffers(const MoeSize& size, Arena& arena);

}  // namespace bitlane::moe_layer
