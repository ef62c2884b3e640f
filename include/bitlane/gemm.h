// Quantized GEMMs. Each runs on `stream`, on the CUDA device of its tensors, and throws:
//
//   ArgumentError            if an argument is invalid, before any kernel is launched
//   UnsupportedProblemError  if the forced variant, the GPU or the build cannot run a valid call
//   Error                    (their base class) if a CUDA call or the self-check fails
//
// `validate` runs only the argument checks, and accepts tensors on any device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "bitlane/core/error.h"
#include "bitlane/producers/activations.h"
#include "bitlane/quantized.h"

namespace bitlane {

/// Returns a 16-byte aligned workspace of `bytes` bytes on the call's device. The memory must stay
/// valid until the work that the call enqueues on its stream completes. A call invokes the
/// allocator at most once, and throws `ArgumentError` if it needs a workspace and the allocator is
/// missing or returns a null or misaligned pointer.
using WorkspaceAllocator = std::function<void*(std::size_t bytes)>;

/// The maximum workspace size, in bytes, that a mixed-input (4-bit weight) GEMM requests.
inline constexpr std::size_t kMaxMixedInputWorkspace = 256'000'000;

/// out = activation(x @ weight.T + bias). With `offsets`, this is a grouped GEMM: each group of
/// rows has its own weight and bias.
///
/// With block-FP8 weights, `x` is block FP8, static FP8, or 16-bit (which the call quantizes), and
/// N and K must be multiples of 16. With 4-bit weights, `x` is 16-bit (W4A16) or has the format and
/// rotation of `weight` (W4A4); K must be a multiple of 16, and N a multiple of 8.
struct LinearArguments {
  Activations x;   ///< `(..., K)`
  Weight weight;   ///< `(N, K)`, or `(G, N, K)` with offsets
  OutputSpec out;  ///< `(..., N)`, 16-bit or quantized
  /// 16-bit `(N,)` or `(G, N)`, with the dtype of `out` unless `out` is quantized.
  std::optional<TensorView> bias = std::nullopt;
  /// int32 `(G,)`: the end row of each group, clamped to [previous offset, M]. Output rows after
  /// the last group are set to zero.
  std::optional<TensorView> offsets = std::nullopt;
  Activation activation = Activation::kNone;
  bool gated = false;  ///< out = activation(gate) * up, `(..., N / 2)`, from a gated weight
  /// The workspace allocator. Required if a 16-bit `x` is quantized or rotated, if `x` is 4-bit,
  /// and on Blackwell.
  WorkspaceAllocator scratch = nullptr;
};

void validate(const LinearArguments& arguments);
void linear(const LinearArguments& arguments, Stream stream);

/// Block-FP8 grouped GEMM in the contiguous layout, with FlashInfer's contract:
/// out[m] = a[m] @ b[m_indices[m]].T. Index -1 produces a row of zeros, and any other index outside
/// [0, G) produces a row of NaN.
struct IndexedGemmArguments {
  TensorView a;          ///< E4M3 `(M, K)`. N and K must be multiples of 128
  TensorView b;          ///< E4M3 `(G, N, K)`
  TensorView a_scale;    ///< fp32 `(M, K / 128)`
  TensorView b_scale;    ///< fp32 `(G, N / 128, K / 128)`
  TensorView m_indices;  ///< int32 `(M,)`
  TensorView out;        ///< bf16 `(M, N)`
  /// If true, also throws `ArgumentError` unless `m_indices` is sorted, lies in [0, G) and changes
  /// only at multiples of 128 rows. This check synchronizes the stream.
  bool validate_indices = false;
  /// If true, N and K need only be multiples of 16, and the scales cover the partial edge blocks.
  bool partial_blocks = false;
  WorkspaceAllocator scratch = nullptr;  ///< Workspace allocator, required on Blackwell
};

void validate(const IndexedGemmArguments& arguments, Stream stream);
void indexed_gemm(const IndexedGemmArguments& arguments, Stream stream);

/// Block-FP8 grouped GEMM in the masked layout, with DeepGEMM's contract:
/// out[g, m] = a[g, m] @ b[g].T for m < masked_m[g]. The other rows of `out` are not written.
struct MaskedGemmArguments {
  TensorView a;             ///< E4M3 `(G, M, K)`. N and K must be multiples of 16
  TensorView b;             ///< E4M3 `(G, N, K)`
  TensorView a_scale;       ///< fp32 `(G, M, ceil(K / 128))`, with any strides
  TensorView b_scale;       ///< fp32 `(G, ceil(N / 128), ceil(K / 128))`
  TensorView masked_m;      ///< int32 `(G,)`, clamped to [0, M]
  TensorView out;           ///< 16-bit `(G, M, N)`
  std::int64_t expected_m;  ///< The mean of `masked_m`. Used only by the kernel heuristic
  WorkspaceAllocator scratch = nullptr;  ///< Workspace allocator, required on Blackwell
};

void validate(const MaskedGemmArguments& arguments);
void masked_gemm(const MaskedGemmArguments& arguments, Stream stream);

}  // namespace bitlane
