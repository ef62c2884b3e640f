// Producers: fused norm, activation and quantization operators. Each runs on `stream`, on the
// device of its tensors, and throws:
//
//   ArgumentError            if an argument is invalid, before anything is written
//   UnsupportedProblemError  if the forced variant, the GPU or the build cannot run a valid call
//   Error                    (their base class) if a CUDA call or the self-check fails
//
// A call is one kernel launch, unless it uses a dynamic scale or operates on 4-bit weights. Inputs
// are fp16 or bf16. The size of the last axis must be a multiple of 16, and rows must be
// contiguous, uniformly strided and 16-byte aligned.
#pragma once

#include <optional>

#include "bitlane/core/error.h"
#include "bitlane/producers/activations.h"
#include "bitlane/quantized.h"

namespace bitlane {

/// Converts `x` to the format of `out`. Here and in `activation`, `x` may also be fp32.
void quantize(const TensorView& x, const OutputSpec& out, Stream stream);

void activation(const TensorView& x, Activation function, const OutputSpec& out, Stream stream);

/// out = function(gate) * up. If `up` is given, `x` is the gate. Otherwise, gate and up are the two
/// halves of the last axis of `x`. They must be both 16-bit or both 4-bit.
void gated_activation(const Activations& x, const std::optional<Activations>& up,
                      Activation function, const OutputSpec& out, Stream stream);

/// z = residual + x * residual_gate
/// out = (normalize(z) * weight + bias) * (1 + scale) + shift
///
/// `residual_gate`, `scale`, `shift` and `gate` each have one row per row of `x`, a single
/// broadcast row, or one row per batch item: `(B, 1, D)` or `(B, D)` for an `x` of shape `(B, L,
/// D)` or `(B * L, D)`.
struct NormArguments {
  TensorView x;                ///< `(..., D)`, with D up to 32768
  bool subtract_mean = false;  ///< LayerNorm if true, RMSNorm if false
  float eps = 1e-6F;
  std::optional<TensorView> weight = std::nullopt;  ///< `(D,)`
  bool one_plus_weight = false;
  std::optional<TensorView> bias = std::nullopt;
  /// Overwritten with z. The norm uses z before it is rounded to 16 bits.
  std::optional<TensorView> residual = std::nullopt;
  std::optional<TensorView> residual_gate = std::nullopt;
  std::optional<TensorView> scale = std::nullopt;
  std::optional<TensorView> shift = std::nullopt;
  std::optional<TensorView> gate = std::nullopt;  ///< Only copied, to each row of `gate_out`
  std::optional<TensorView> gate_out = std::nullopt;
};

void norm(const NormArguments& arguments, const OutputSpec& out, Stream stream);

/// RMSNorm over the channels at each position of a video. A 16-bit output has the shape of `x`. A
/// quantized output has the shape `(B, T, H, W, C)` and cannot be block FP8.
struct ChannelNormArguments {
  TensorView x;       ///< `(B, C, T, H, W)`, with contiguous frames and C up to 4096
  TensorView weight;  ///< `(C,)`
  std::optional<TensorView> bias = std::nullopt;
  float eps = 1e-6F;
  bool silu = false;
  /// Both caches are `(B, C, 2, H, W)`, and may be the same tensor. `next_cache` receives the last
  /// two frames of the concatenation of `previous_cache` (zeros if absent) and the 16-bit output.
  std::optional<TensorView> previous_cache = std::nullopt;
  std::optional<TensorView> next_cache = std::nullopt;
};

void channel_norm(const ChannelNormArguments& arguments, const OutputSpec& out, Stream stream);

/// Quantizes `w` (fp32, fp16 or bf16) into `out`, which must be in the checkpoint layout. Each
/// matrix of a 4-bit weight gets a dynamic global scale or, if `calibrated`, uses the one that
/// `out.global_scale` already holds.
void quantize_weight(const TensorView& w, const Weight& out, Stream stream,
                     bool calibrated = false);

/// Repacks the codes and scales of a 4-bit `weight` from the checkpoint layout into the repacked
/// layout of `out`, or the reverse.
void reorder(const Weight& weight, const Weight& out, Stream stream);

/// Dequantizes into `out`, which is fp32, fp16 or bf16. `weight` must be in the checkpoint layout.
void dequantize(const Activations& x, const TensorView& out, Stream stream);
void dequantize(const Weight& weight, const TensorView& out, Stream stream);

}  // namespace bitlane
