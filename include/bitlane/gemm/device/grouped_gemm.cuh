#pragma once

#include <cstddef>
#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/core/gpu.h"
#include "bitlane/gemm/kernel/grouped_gemm.cuh"

namespace bitlane::gemm::device {

/// The host-side launcher of a grouped GEMM kernel. It launches on the current device.
template <class Kernel>
class GroupedGemm {
 public:
  struct Arguments {
    Problem problem;
    LaunchConfig launch_config;
    Gpu gpu;
  };

  /// Returns null if the kernel supports `arguments`, and otherwise the reason why it does not. The
  /// caller must validate the operand layouts.
  static const char* can_implement(const Arguments& arguments) {
    if (arguments.gpu.shared_bytes_per_block < kSharedBytes) {
      return "the GPU has too little shared memory per CTA for this variant";
    }
    if (arguments.launch_config.blocks % arguments.launch_config.cluster != 0) {
      return "launch_config.blocks must be a multiple of launch_config.cluster";
    }
    return nullptr;
  }

  static std::size_t get_workspace_size(const Arguments& /*arguments*/) { return 0; }

  void initialize(const Arguments& arguments) {
    arch::set_max_shared_memory<kernel::grouped_gemm_kernel<Kernel>>(arguments.gpu, kSharedBytes);
    params_ = Kernel::make_params(arguments.problem, arguments.launch_config);
    launch_shape_ = {.grid = dim3(arguments.launch_config.blocks),
                     .block = dim3(Kernel::kThreads),
                     .shared_bytes = kSharedBytes,
                     .cluster = arguments.launch_config.cluster};
    architecture_ = arguments.gpu.architecture;
  }

  void run(cudaStream_t stream) const {
    arch::launch(kernel::grouped_gemm_kernel<Kernel>, launch_shape_, architecture_, stream,
                 params_);
  }

  void operator()(const Arguments& arguments, cudaStream_t stream) {
    const char* unsupported_reason = can_implement(arguments);
    require<Error>(unsupported_reason == nullptr,
                   "the kernel variant cannot run: ", unsupported_reason);
    initialize(arguments);
    run(stream);
  }

 private:
  static constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);
  static_assert(kSharedBytes <= Kernel::kSharedLimit);

  typename Kernel::Params params_;
  arch::LaunchShape launch_shape_;
  int architecture_ = 0;
};

}  // namespace bitlane::gemm::device
