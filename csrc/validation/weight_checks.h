// Shape and dtype checks of quantized weights, for every operator that reads or writes them.
#pragma once

#include "validation/quantized_checks.h"

namespace bitlane {

/// This limit on K ensures that 128 rows of activations always fit in the GEMM's workspace.
inline constexpr std::int64_t kMaxMixedInputK = std::int64_t{1} << 19;

inline constexpr PartNames kWeightArgumentNames{"weight", "weight", "weight.scales",
                                                "weight.global_scale"};

struct CheckedWeight {
  Extents shape;  ///< The logical shape, in elements
  std::int64_t groups;
  std::int64_t parts;
  std::int64_t part_rows;
  std::int64_t k;
  Matrix codes;
  Argument scales;       ///< Unset in the repacked layout. FP8 scales may have any strides
  float* global_scales;  ///< Null if there are no global scales
};

/// Checks that `format` supports the shape of `values`, which is the logical shape of a weight.
void check_weight_shape(const Argument& values, Format format, bool gated);

/// Validates `weight` and adds its tensors to `operands`.
CheckedWeight check_weight(Operands& operands, const Weight& weight, const PartNames& names,
                           bool is_output);

}  // namespace bitlane
