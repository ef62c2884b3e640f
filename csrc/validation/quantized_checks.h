// Shape and dtype checks of quantized tensors, for every operator that reads or writes one.
#pragma once

#include "bitlane/formats/fp4_scales.h"
#include "bitlane/producers/sources.h"
#include "bitlane/quantized.h"
#include "validation/checks.h"

namespace bitlane {

/// The names of a quantized tensor and of its components in error messages.
struct PartNames {
  const char* whole;
  const char* codes;
  const char* scales;
  const char* global_scale;
};

inline constexpr PartNames kXNames{"x", "x.codes", "x.scales", "x.global_scale"};
inline constexpr PartNames kUpNames{"up", "up.codes", "up.scales", "up.global_scale"};
inline constexpr PartNames kOutNames{"out", "out.codes", "out.scales", "out.global_scale"};

/// Validated activations in any format.
struct CheckedActivations {
  Extents shape;  ///< The logical shape, in elements
  Matrix data;
  /// For FP8, this holds the scale of each row and block; a static scale has strides of 0. For
  /// 4-bit formats, it holds the scale bytes.
  Matrix scales;
  float* global_scale;  ///< Null if there is no global scale

  [[nodiscard]] formats::Fp4Scales get_fp4_scales(ScaleLayout layout) const;
};

/// Validates `activations` and adds its tensors to `operands`. If `shape` is not null, it is the
/// required logical shape.
CheckedActivations check_activations(Operands& operands, const Activations& activations,
                                     const PartNames& names, bool is_output,
                                     const Extents* shape = nullptr);

/// Validates the row-major `scales` of 4-bit activations or weights with the logical shape `shape`.
Matrix check_linear_fp4_scales(const Argument& scales, const Extents& shape);

/// Returns the source that decodes `x`, which must be in a 4-bit format.
producers::Fp4Source make_fp4_source(const Activations& x, const CheckedActivations& checked);

/// Checks that `argument` has exactly one fp32 element, and returns its address.
float* check_scalar(const Argument& argument);

}  // namespace bitlane
