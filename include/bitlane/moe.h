// The mixture-of-experts (MoE) layer. It runs as a few kernel launches on `stream`, on the CUDA
// device of its tensors. It throws `ArgumentError` before the first launch if an argument is
// invalid, and `UnsupportedProblemError` or `Error` as described in `gemm.h`. `validate` runs only
// the argument checks, and accepts tensors on any device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "bitlane/gemm.h"

namespace bitlane {

inline constexpr std::int64_t kMaxExperts = 4096;

/// out[t] = sum over j of
///     topk_weights[t, j] * down[e] @ (activation(gate[e] @ x[t]) * up[e] @ x[t]),
/// where e = topk_ids[t, j] - first_expert. An e outside [0, E) contributes nothing.
///
/// `gate_up` and `down` must have the same format and rotation. With block-FP8 weights, the
/// activations of each GEMM are quantized per 1x128 block, and `x` may already be FP8. With 4-bit
/// weights, `x` is not quantized. 16-bit intermediate values are bf16, so an fp16 `out` overflows
/// only if the weighted sum does.
struct MoeArguments {
  Activations x;            ///< `(..., H)`
  Weight gate_up;           ///< `(E, 2 I, H)` and gated, or without a gate `(E, I, H)`
  Weight down;              ///< `(E, H, I)`
  TensorView topk_ids;      ///< int32 or int64 `(..., top_k)`
  TensorView topk_weights;  ///< fp32, fp16 or bf16 `(..., top_k)`
  TensorView out;           ///< 16-bit `(..., H)`, with the dtype of `x` unless `x` is quantized
  std::optional<TensorView> gate_up_bias = std::nullopt;  ///< `(E, 2 I)` or `(E, I)`, like `out`
  std::optional<TensorView> down_bias = std::nullopt;     ///< `(E, H)`, like `out`
  Activation activation = Activation::kSilu;
  bool gated = true;
  /// If set, gate becomes min(gate, limit) before the activation, and up becomes
  /// clamp(up, -limit, limit) + up_offset.
  std::optional<float> limit = std::nullopt;
  float up_offset = 0;
  std::int64_t first_expert = 0;
  /// The expert count across all ranks, if the weights hold only a shard of the experts. Used only
  /// by the kernel heuristic.
  std::optional<std::int64_t> total_experts = std::nullopt;
  /// A uint8 tensor of at least `moe_scratch_bytes` bytes. If absent, the call allocates its
  /// workspace with `scratch`.
  std::optional<TensorView> workspace = std::nullopt;
  WorkspaceAllocator scratch = nullptr;
};

struct MoeSize {
  std::int64_t tokens;
  std::int64_t top_k;
  std::int64_t experts;
  std::int64_t hidden;
  std::int64_t intermediate;
  Format format;  ///< The weight format
  bool rotated = false;
};

/// Returns the workspace size in bytes, which grows with `tokens * top_k` and by four bytes per
/// expert. Throws `ArgumentError` if `size` is invalid.
std::size_t moe_scratch_bytes(const MoeSize& size);

void validate(const MoeArguments& arguments);
void moe(const MoeArguments& arguments, Stream stream);

inline constexpr std::int64_t kMaxRoutedExperts = 1024;
inline constexpr std::int64_t kMaxRoutedTopK = 32;

/// Selects each token's `top_k` largest logits in descending order, breaking ties by the lowest
/// expert id, and computes their softmax weights. A NaN logit compares as the largest, and makes
/// all weights of its token NaN.
struct RouteArguments {
  TensorView logits;        ///< fp32, fp16 or bf16 `(..., E)`
  TensorView topk_weights;  ///< fp32, fp16 or bf16 `(..., top_k)`
  TensorView topk_ids;      ///< int64 `(..., top_k)`
  bool normalize = true;    ///< If true, the softmax covers only the selected experts
};

void validate(const RouteArguments& arguments);
void route(const RouteArguments& arguments, Stream stream);

}  // namespace bitlane
