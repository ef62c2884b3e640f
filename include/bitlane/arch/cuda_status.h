#pragma once

#include <cuda_runtime_api.h>

#include "bitlane/core/error.h"

namespace bitlane::arch {

/// Throws `Error` unless `status` is `cudaSuccess`. `action` names the operation in the message.
inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) [[unlikely]] {
    cudaGetLastError();  // Clears the error, so that a later call does not report it.
    fail<Error>("CUDA failed while ", action, ": ", cudaGetErrorString(status));
  }
}

/// Looks up the driver function `name` through the runtime, so that the library loads without a
/// driver. Throws `Error` if the lookup fails.
template <class Function>
Function* get_driver_function(const char* name) {
  constexpr unsigned kSignatureVersion = 12000;
  void* function = nullptr;
  check_cuda(
      cudaGetDriverEntryPointByVersion(name, &function, kSignatureVersion, cudaEnableDefault),
      "looking up a driver function");
  require<Error>(function != nullptr, "the CUDA driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace bitlane::arch
