#include "bitlane/core/error.h"
#include "runtime/gpu_scope.h"
#include "runtime/kernel_set.h"

namespace bitlane {

GpuScope::GpuScope(Device device) {
  fail<UnsupportedProblemError>("this build of bitlane is for the CPU only, and cannot use ",
                                device,
                                ". Rebuild it with nvcc on PATH and "
                                "BITLANE_ARCHS set to the GPU's architecture, such as 90");
}

GpuScope::~GpuScope() = default;

// A `GpuScope` cannot be constructed in this build, so these stubs are unreachable.
bool is_capturing(Stream /*stream*/) { return false; }
std::string find_native_mismatch(Device /*device*/) { return {}; }
void GpuScope::zero(void* /*data*/, std::size_t /*bytes*/, Stream /*stream*/) const {}
void GpuScope::copy(void* /*destination*/, const void* /*source*/, std::size_t /*bytes*/,
                    Stream /*stream*/) const {}
void GpuScope::download(void* /*destination*/, const void* /*source*/, std::size_t /*bytes*/,
                        Stream /*stream*/, const char* /*purpose*/) const {}

}  // namespace bitlane
