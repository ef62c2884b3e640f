// Utilities shared by the adapters to CUTLASS's collective GEMMs.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "bitlane/arch/cuda_status.h"
#include "bitlane/core/gpu.h"

namespace bitlane::gemm::collective {

template <class Epilogue>
using AutoStageCount = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
    sizeof(typename Epilogue::SharedStorage))>;

/// Returns the CuTe stride of a matrix with contiguous rows. `row_stride` is in elements, also for
/// 4-bit types.
template <class Stride>
CUTE_HOST_DEVICE Stride make_row_major_stride(std::int64_t row_stride) {
  Stride stride{};
  cute::get<0>(stride) = row_stride;
  return stride;
}

inline cutlass::KernelHardwareInfo make_hardware_info(const Gpu& gpu) {
  cutlass::KernelHardwareInfo hardware;
  hardware.device_id = gpu.ordinal;
  hardware.sm_count = gpu.sm_count;
  return hardware;
}

/// Launches `Kernel` without PDL, because these CUTLASS kernels read their group tables before
/// their PDL wait.
template <class Kernel>
void launch(const typename Kernel::Arguments& arguments, void* workspace, cudaStream_t stream) {
  cutlass::gemm::device::GemmUniversalAdapter<Kernel> gemm;
  cutlass::Status status = gemm.can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = gemm.run(arguments, workspace, stream);
  require<Error>(status == cutlass::Status::kSuccess,
                 "CUTLASS could not launch its GEMM: ", cutlassGetStatusString(status));
}

}  // namespace bitlane::gemm::collective
