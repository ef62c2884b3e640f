// Decides whether a call uses the native kernels: CUTLASS's GEMMs and the hardware FP4 conversion.
// They have never been tested on a Blackwell GPU, so each device must first pass a self-check.
#pragma once

#include <string>

#include "bitlane/core/gpu.h"
#include "bitlane/core/tensor.h"

namespace bitlane {

/// Returns whether the kernel set is `auto`, the only one in which Hopper uses the SM90 backend.
bool is_sm90_backend_enabled();

/// Returns whether a call on `gpu`, which must be the current device, uses the native kernels. Runs
/// the self-check if it is pending, unless `stream` is capturing, in which case the result is
/// false. Throws if the self-check has failed, in this call or an earlier one.
bool uses_native_kernels(const Gpu& gpu, Stream stream);

/// Returns whether this thread is running the self-check. Its calls use the native kernels and
/// ignore forced variants.
bool is_checking_native_kernels();

/// Runs the self-check on `device`. Returns a description of the first mismatch, or an empty string
/// if it passes. Defined in csrc/runtime/self_check.
std::string find_native_mismatch(Device device);

}  // namespace bitlane
