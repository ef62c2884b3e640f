#pragma once

#include <optional>

#include "bitlane/quantized.h"

namespace bitlane::gemm {

/// Returns the minimum M for which `linear` on `device` and `stream` runs a CUTLASS GEMM, or
/// nullopt if no M does. It assumes a `weight_shape` matrix in `format`, activations in that format
/// as a producer writes them, a 16-bit output and no activation function.
std::optional<int> get_native_gemm_min_rows(Format format, MatrixShape weight_shape, bool has_bias,
                                            Device device, Stream stream);

}  // namespace bitlane::gemm
