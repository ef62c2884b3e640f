// Kernel launches. From SM90 on, every kernel uses programmatic dependent launch (PDL), so it must
// call `pdl_wait` before it reads or writes global memory.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "bitlane/arch/cuda_status.h"
#include "bitlane/core/gpu.h"
#include "bitlane/core/macros.h"

namespace bitlane::arch {

/// Waits until the previous kernel of the stream has finished and its writes are visible.
BITLANE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Allows the next kernel to start its prologue once one thread of every CTA has called this. At
/// least one kernel of each operator call must call it only after `pdl_wait`; otherwise the number
/// of resident, waiting kernels would keep growing.
BITLANE_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Prefetches `address` to L2. This is safe before `pdl_wait`: L2 is coherent, so a later write
/// replaces the prefetched data.
BITLANE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

/// Raises the dynamic shared memory limit of `Kernel` from the default 48 KB to `bytes` on the
/// current device. The limit is set once per device, so `bytes` must be the same in every call.
template <auto Kernel>
void set_max_shared_memory(const Gpu& gpu, int bytes) {
  static std::atomic<bool> is_configured[Gpu::kMaxDevices];
  if (is_configured[gpu.ordinal]) return;
  check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  is_configured[gpu.ordinal] = true;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;
};

/// Launches `kernel` on `stream`, and throws `Error` if the launch fails. `architecture` is the
/// current device's compute capability, such as 90.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, int architecture,
            cudaStream_t stream, const Parameters&... parameters) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = architecture >= 90 ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};

  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = shape.cluster > 1 ? 2U : 1U};
  std::array<void*, sizeof...(Parameters)> addresses{
      static_cast<void*>(const_cast<Parameters*>(&parameters))...};
  check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), addresses.data()),
             "launching a kernel");
}

}  // namespace bitlane::arch
