#pragma once

#include <cstddef>
#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/core/gpu.h"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/kernel/multistage_gemm.cuh"

namespace bitlane::gemm::device {

/// The host-side launcher of a dense GEMM or a convolution. It launches on the current device.
template <class Kernel>
class MultistageGemm {
  using Operands = typename Kernel::Operands;
  using MultistageEpilogueOp = typename Kernel::MultistageEpilogueOp;
  using ThreadblockShape = typename Kernel::Mma::Shape;

 public:
  struct Arguments {
    typename Operands::Problem problem;
    MultistageEpilogueParams epilogue_params;
    Gpu gpu;
    int splits = 1;  ///< The split-K factor.
  };

  /// Returns null if the kernel supports `arguments`, and otherwise the reason why it does not.
  static const char* can_implement(const Arguments& arguments) {
    if (arguments.gpu.shared_bytes_per_block < kSharedBytes) {
      return "the GPU has too little shared memory per CTA for this variant";
    }
    if (arguments.epilogue_params.columns % MultistageEpilogueOp::kSize != 0) {
      return "the output's channels must be a multiple of 8, or of 16 for a quantized output";
    }
    return Operands::can_implement(arguments.problem);
  }

  static std::size_t get_workspace_size(const Arguments& arguments) {
    return get_split_k_workspace_size(arguments.epilogue_params, arguments.splits);
  }

  void initialize(const Arguments& arguments, void* workspace) {
    const MultistageEpilogueParams& epilogue_params = arguments.epilogue_params;
    const cutlass::gemm::GemmCoord tile_counts(
        ceil_div(epilogue_params.rows, ThreadblockShape::kM),
        ceil_div(epilogue_params.columns, ThreadblockShape::kN), arguments.splits);
    arch::set_max_shared_memory<kernel::multistage_gemm_kernel<Kernel>>(arguments.gpu,
                                                                        kSharedBytes);
    params_ = {
        .operands = Operands::make_params(arguments.problem, epilogue_params, arguments.splits),
        .epilogue_op = {epilogue_params},
        .tile_counts = tile_counts,
        .log_swizzle = Kernel::Swizzle::get_log_tile(tile_counts),
        .partials = {arguments.splits > 1 ? workspace : nullptr,
                     static_cast<std::uint32_t>(epilogue_params.columns)}};
    architecture_ = arguments.gpu.architecture;
  }

  void run(cudaStream_t stream) const {
    const dim3 grid = Kernel::Swizzle::get_grid_shape(params_.tile_counts);
    arch::launch(kernel::multistage_gemm_kernel<Kernel>,
                 {grid, dim3(Kernel::kThreads), kSharedBytes}, architecture_, stream, params_);
    if (params_.partials.data == nullptr) return;

    const MultistageEpilogueOp& epilogue_op = params_.epilogue_op;
    const cutlass::FastDivmod threads_per_row(
        round_up(epilogue_op.columns / MultistageEpilogueOp::kSize, producers::kLanesPerScale));
    const dim3 reduction_grid(
        ceil_div(epilogue_op.rows * threads_per_row.divisor, kernel::kReductionThreads));
    arch::launch(kernel::split_reduction_kernel<MultistageEpilogueOp>,
                 {reduction_grid, dim3(kernel::kReductionThreads)}, architecture_, stream,
                 epilogue_op, params_.partials, int{params_.tile_counts.k()}, threads_per_row);
  }

  void operator()(const Arguments& arguments, void* workspace, cudaStream_t stream) {
    const char* unsupported_reason = can_implement(arguments);
    require<Error>(unsupported_reason == nullptr,
                   "the kernel variant cannot run: ", unsupported_reason);
    initialize(arguments, workspace);
    run(stream);
  }

 private:
  static constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);

  typename Kernel::Params params_;
  int architecture_ = 0;
};

}  // namespace bitlane::gemm::device
