// Forward convolution in the channels-last layout. It follows the conventions of `gemm.h`,
// including its exceptions: `ArgumentError`, `UnsupportedProblemError` and `Error`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "bitlane/gemm.h"

namespace bitlane {

/// One value each for time, height and width. A 2D convolution reads only the last two.
using ConvSizes = std::array<std::int64_t, 3>;

/// out = activation(conv(x, weight) + bias + residual). `out` is 16-bit, and all 16-bit operands
/// must have its dtype. All tensors must be contiguous, and C and K must be multiples of 8. 4-bit
/// operands are first dequantized into the workspace, because the convolution reads each value many
/// times.
struct ConvArguments {
  Activations x;  ///< `(B, [T,] H, W, C)`, 16-bit or 4-bit
  /// Either `Format::kUnquantized`, with `codes` of shape `(K, [kT,] kH, kW, C)`, or a 4-bit weight
  /// flattened to `(K, [kT *] kH * kW * C)`.
  Weight weight;
  TensorView out;                                     ///< `(B, [T',] H', W', K)`
  std::optional<TensorView> bias = std::nullopt;      ///< `(K,)`
  std::optional<TensorView> residual = std::nullopt;  ///< Like `out`, which it may alias
  ConvSizes kernel = {};                              ///< Filter size, read only for 4-bit weights
  ConvSizes stride = {1, 1, 1};
  ConvSizes padding = {};
  ConvSizes dilation = {1, 1, 1};
  Activation activation = Activation::kNone;
  /// If true, pads the time axis only at the front, by (kT - 1) * dilation frames. The time entry
  /// of `padding` must then be 0.
  bool causal = false;
  /// The last frames of the previous chunk of `x`, which replace the causal padding. Its batch
  /// items need not be adjacent in memory. If B > 1, the 4-bit scales of both `previous` and `x`
  /// must use `ScaleLayout::kLinear`.
  std::optional<Activations> previous = std::nullopt;
  /// The workspace allocator. Required for 4-bit operands and for `previous`.
  WorkspaceAllocator scratch = nullptr;
};

/// Throws `ArgumentError` if `arguments` is invalid for `rank` spatial dimensions (2 or 3).
void validate(const ConvArguments& arguments, int rank);
void conv2d(const ConvArguments& arguments, Stream stream);
void conv3d(const ConvArguments& arguments, Stream stream);

}  // namespace bitlane
