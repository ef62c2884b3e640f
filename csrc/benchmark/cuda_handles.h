#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>

#include "bitlane/arch/cuda_status.h"

namespace bitlane::harness {

template <class Handle>
using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

/// Calls `create(&handle)` and returns an owning pointer that releases the handle with `destroy`.
template <class Handle, class Create>
UniqueHandle<Handle> make_unique_handle(cudaError_t (*destroy)(Handle), Create create) {
  Handle handle = nullptr;
  arch::check_cuda(create(&handle), "creating a resource");
  return {handle, destroy};
}

inline UniqueHandle<void*> allocate_device_memory(std::size_t bytes) {
  return make_unique_handle(cudaFree, [&](void** memory) { return cudaMalloc(memory, bytes); });
}

}  // namespace bitlane::harness
