#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "bitlane/core/tensor.h"

namespace bitlane {

/// The storage format of a tensor. An element's value is code * block scale * global scale.
enum class Format : std::uint8_t {
  kUnquantized,  ///< Floating-point values, with no scales
  kFp8Block,     ///< E4M3 codes; fp32 scales for 1x128 activations or 128x128 weights
  kFp8,          ///< E4M3 codes and a global scale
  kNvfp4,        ///< E2M1 codes, two per byte; one E4M3 scale per 16 codes; a global scale
  kE0m3,         ///< Like `kNvfp4`, with integer codes from -7 to 7
};

constexpr bool is_4_bit(Format format) {
  return format == Format::kNvfp4 || format == Format::kE0m3;
}

/// The memory layout of the block scales of 4-bit activations.
enum class ScaleLayout : std::uint8_t {
  kSwizzled,  ///< Contiguous, in the tiles that Blackwell's tensor cores read
  kLinear,    ///< `(..., D / 16)`
};

/// Activations `(..., D)` in any format. Block FP8 has scales `(..., ceil(D / 128))`. 4-bit data is
/// uint8 `(..., D / 2)`.
struct Activations {
  TensorView data;
  Format format = Format::kUnquantized;
  std::optional<TensorView> scales = std::nullopt;
  std::optional<TensorView> global_scale = std::nullopt;  ///< One fp32 element. 1 if absent
  ScaleLayout layout = ScaleLayout::kSwizzled;
  bool rotated = false;  ///< 4-bit blocks hold the Hadamard transform of the values
};

struct MatrixShape {
  std::int64_t n;
  std::int64_t k;
};

/// Weights of shape `(N, K)` or `(G, N, K)`. If `gated`, the two halves of N are separate matrices:
/// gate, then up.
///
/// Block FP8 has scales `([G,] ceil(N / 128), ceil(K / 128))`, with `2 * ceil(N / 2 / 128)` rows of
/// scales if `gated`. 4-bit weights have codes `([G,] N, K / 2)` and unsigned scales
/// `([G,] N, K / 16)`. That is their checkpoint layout; GEMMs on a GPU require the repacked layout,
/// which `reorder` produces.
struct Weight {
  TensorView codes;
  std::optional<TensorView> scales;
  bool gated = false;
  Format format = Format::kFp8Block;
  /// For 4-bit formats, one fp32 scale per matrix: `([G,] gated ? 2 : 1)`. Defaults to 1 if absent.
  std::optional<TensorView> global_scale = std::nullopt;
  bool rotated = false;
  /// The logical N and K, set only if the weight is in the repacked layout. `codes` then holds both
  /// codes and scales, in the shape that `shape_in_cells` returns, and `scales` is absent.
  std::optional<MatrixShape> in_cells = std::nullopt;
};

/// Returns the shape of the uint8 tensor that stores, in the repacked layout, a weight whose
/// logical `shape` is `([G,] N, K)`.
Extents shape_in_cells(const Extents& shape, bool gated);

/// Requests the global scale that maps the largest finite magnitude to the format's maximum.
/// Computing it requires a second pass over the input.
struct DynamicScale {};
/// The source of a global scale: none, a constant, one fp32 element on the device, or dynamic.
using GlobalScale = std::variant<std::monostate, float, TensorView, DynamicScale>;

/// Describes the output tensor of an operator and how values are quantized into it.
struct OutputSpec {
  /// The output. `tensor.global_scale`, if present, receives the global scale that was used.
  Activations tensor;
  /// Required for static FP8 and the 4-bit formats. With other formats, setting it is an
  /// `ArgumentError`.
  GlobalScale global_scale = {};  // NOLINT(readability-redundant-member-init): makes it optional.
  /// `(D,)`, of any floating-point dtype. Multiplies the values as the last step, as AWQ requires.
  std::optional<TensorView> channel_scale = std::nullopt;
};

}  // namespace bitlane
