#include "bitlane/gemm/kernel/rotate_rows.cuh"
#include "gemm/mixed_input/rotation.h"
#include "runtime/element_types.h"

namespace bitlane::gemm {

void rotate_rows(const TensorView& rows, Rows out, float* scales, const std::int32_t* end_row,
                 int first_row, const Gpu& gpu, Stream stream) {
  const Rows in{rows.data, static_cast<std::uint32_t>(rows.strides[0])};
  with_16_bit_type(rows.dtype, [&]<class Element>(Element) {
    arch::launch(kernel::rotate_rows_kernel<Element>,
                 {dim3(rows.shape[0]), dim3(kernel::kRotationThreads)}, gpu.architecture, stream,
                 in, out, scales, static_cast<std::uint32_t>(rows.shape[1]), end_row, first_row);
  });
}

}  // namespace bitlane::gemm
