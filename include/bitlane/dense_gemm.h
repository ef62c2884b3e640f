// The dense (unquantized) GEMM. It follows the conventions of `gemm.h`, including its exceptions:
// `ArgumentError`, `UnsupportedProblemError` and `Error`.
#pragma once

#include <cstdint>
#include <optional>

#include "bitlane/gemm.h"

namespace bitlane {

inline constexpr int kMaxSplitK = 64;

/// out = activation(alpha * a @ b.T + beta * c + bias). The inputs are all fp16, all bf16 or all
/// fp32; fp32 is multiplied as TF32. K times the element size must be a multiple of 16 bytes, and N
/// must be a multiple of 8.
struct DenseGemmArguments {
  TensorView a;    ///< `(..., K)`
  TensorView b;    ///< `(N, K)`
  OutputSpec out;  ///< `(..., N)`, with the input dtype, or quantized if N is a multiple of 16
  /// Has the shape of `out`, which it may alias. It is not read if `beta` is 0.
  std::optional<TensorView> c = std::nullopt;
  std::optional<TensorView> bias = std::nullopt;  ///< `(N,)`
  float alpha = 1;
  float beta = 1;
  Activation activation = Activation::kNone;
  /// The split-K factor. The fp32 partial sums are stored in a workspace from `scratch`. By
  /// default, the heuristic selects the factor.
  std::optional<std::int64_t> splits = std::nullopt;
  WorkspaceAllocator scratch = nullptr;
};

void validate(const DenseGemmArguments& arguments);
void dense_gemm(const DenseGemmArguments& arguments, Stream stream);

}  // namespace bitlane
