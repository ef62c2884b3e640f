// Host and device types shared by the dense GEMM and the convolution, which both run on CUTLASS's
// multistage main loops.
#pragma once

#include <cstddef>

#include "bitlane/core/rows.h"
#include "bitlane/producers/activations.h"
#include "bitlane/producers/output.h"

namespace bitlane::gemm {

/// The compile-time configuration of a multistage kernel, passed as one template argument.
struct MultistageTileConfig {
  int m;
  int n;
  int tile_k_bytes;
  int warp_rows = 64;
  int warp_columns = 64;
  int stages;
  /// The threadblock swizzle size: this many consecutive CTAs compute tiles with the same M
  /// coordinate, for L2 reuse.
  int swizzle = 1;
  /// Whether the epilogue stores through the producers' sinks, which can quantize the output.
  bool quantizes = false;

  [[nodiscard]] constexpr int shared_bytes() const { return stages * (m + n) * tile_k_bytes; }
};

/// The epilogue computes `output = activation(alpha * accumulator + beta * addend +
/// bias)`. `addend` and `bias` may be null, and have the element type of the operands.
struct MultistageEpilogueParams {
  int rows;
  int columns;
  float alpha;
  float beta;
  Rows addend;
  Rows bias;
  Activation activation;
  producers::Output output;
};

/// Returns the size in bytes of the fp32 partial sums that split-K writes for the reduction kernel.
inline std::size_t get_split_k_workspace_size(const MultistageEpilogueParams& epilogue_params,
                                              int splits) {
  return splits > 1 ? sizeof(float) * splits * epilogue_params.rows * epilogue_params.columns : 0;
}

/// The operands of `accumulator = a @ b.T`.
struct DenseOperands {
  Rows a;
  Rows b;
  int k;
};

}  // namespace bitlane::gemm
