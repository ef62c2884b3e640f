#pragma once

#include <cstdint>

#include "bitlane/core/gpu.h"
#include "bitlane/core/rows.h"
#include "bitlane/core/tensor.h"

namespace bitlane::gemm {

/// Launches `rotate_rows_kernel` on the matrix `rows`, writing fp16 values to `out` and one scale
/// per row to `scales`. If `end_row` is not null, rows from index `*end_row - first_row` on are
/// treated as zeros.
void rotate_rows(const TensorView& rows, Rows out, float* scales, const std::int32_t* end_row,
                 int first_row, const Gpu& gpu, Stream stream);

}  // namespace bitlane::gemm
