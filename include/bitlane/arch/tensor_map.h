#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "bitlane/arch/cuda_status.h"

namespace bitlane::arch {

/// The row size under the 128-byte swizzle of TMA and wgmma, which XORs the index of each 16-byte
/// unit of a row with the row index modulo 8. A swizzled tile must be 1024-byte aligned.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kSwizzleAlignment = 1024;

struct TensorMapAxis {
  std::int64_t size;
  std::int64_t stride;  ///< In elements
  int box = 1;
};

/// Creates the TMA descriptor of a tensor with 1- or 2-byte elements. `axes` lists the innermost
/// axis first. A box with rows of 32, 64 or 128 bytes uses the swizzle of that width. Out-of-bounds
/// reads return zeros, and out-of-bounds writes are dropped. `promote_l2_256b` raises the L2
/// promotion size from 128 to 256 bytes, which DRAM delivers faster. Throws `Error` if the driver
/// rejects the descriptor.
template <std::size_t Rank>
CUtensorMap make_tensor_map(const void* data, int element_bytes, const TensorMapAxis (&axes)[Rank],
                            bool promote_l2_256b = true) {
  static auto* const encode =
      get_driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, Rank> sizes{};
  std::array<cuuint64_t, Rank> strides{};
  std::array<cuuint32_t, Rank> box{};
  std::array<cuuint32_t, Rank> element_strides{};
  for (std::size_t axis = 0; axis < Rank; ++axis) {
    sizes[axis] = axes[axis].size;
    strides[axis] = axes[axis].stride * element_bytes;
    box[axis] = axes[axis].box;
    element_strides[axis] = 1;
  }
  const int row_bytes = axes[0].box * element_bytes;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  if (row_bytes == 32) swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
  if (row_bytes == 64) swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
  if (row_bytes == 128) swizzle = CU_TENSOR_MAP_SWIZZLE_128B;

  CUtensorMap map;
  const CUresult status = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      Rank, const_cast<void*>(data), sizes.data(), &strides[1], box.data(), element_strides.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      promote_l2_256b ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<Error>(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", status);
  return map;
}

}  // namespace bitlane::arch
