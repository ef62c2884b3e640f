#include "runtime/gpu_scope.h"

#include <cuda.h>

#include <array>
#include <mutex>

#include "bitlane/arch/cuda_status.h"
#include "build_config.h"
#include "validation/checks.h"

namespace bitlane {
namespace {

int get_device_attribute(cudaDeviceAttr attribute, int ordinal) {
  int value = 0;
  arch::check_cuda(cudaDeviceGetAttribute(&value, attribute, ordinal),
                   "reading a device attribute");
  return value;
}

const Gpu& get_gpu_properties(int ordinal) {
  static std::array<Gpu, Gpu::kMaxDevices> gpus;
  static std::array<std::once_flag, Gpu::kMaxDevices> init_flags;
  check_range("the CUDA ordinal", ordinal, 0, Gpu::kMaxDevices - 1);
  std::call_once(init_flags[ordinal], [&] {
    gpus[ordinal] = {
        .ordinal = ordinal,
        .architecture = 10 * get_device_attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                        get_device_attribute(cudaDevAttrComputeCapabilityMinor, ordinal),
        .sm_count = get_device_attribute(cudaDevAttrMultiProcessorCount, ordinal),
        .shared_bytes_per_block =
            get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
        .l2_bytes = get_device_attribute(cudaDevAttrL2CacheSize, ordinal)};
    if (Gpu& gpu = gpus[ordinal]; gpu.architecture == build::kEmulationArch) {
      gpu.architecture = build::kArchitectures[0];
      gpu.shared_bytes_per_block = (gpu.architecture == 80 ? 163 : 99) * 1024;
    }
  });
  return gpus[ordinal];
}

/// Contexts are saved and restored through the driver API, because `cudaSetDevice` would create a
/// context on device 0 for a thread that had none.
struct DriverApi {
  decltype(cuCtxGetCurrent)* get_context =
      arch::get_driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      arch::get_driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const DriverApi& get_driver_api() {
  static const DriverApi functions;
  return functions;
}

}  // namespace

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus capture{};
  arch::check_cuda(cudaStreamIsCapturing(stream, &capture), "querying a stream");
  return capture != cudaStreamCaptureStatusNone;
}

GpuScope::GpuScope(Device device) : gpu_(&get_gpu_properties(device.ordinal)) {
  get_driver_api().get_context(&previous_);
  int current = -1;
  if (previous_ != nullptr) arch::check_cuda(cudaGetDevice(&current), "reading the current device");
  switched_ = current != device.ordinal;
  if (switched_) arch::check_cuda(cudaSetDevice(device.ordinal), "selecting a device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already loaded the driver API.
GpuScope::~GpuScope() {
  if (switched_) get_driver_api().set_context(previous_);
}

void GpuScope::zero(void* data, std::size_t bytes, Stream stream) const {
  arch::check_cuda(cudaMemsetAsync(data, 0, bytes, stream), "filling memory");
}

void GpuScope::copy(void* destination, const void* source, std::size_t bytes, Stream stream) const {
  arch::check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToDevice, stream),
                   "copying");
}

void GpuScope::download(void* destination, const void* source, std::size_t bytes, Stream stream,
                        const char* purpose) const {
  require(!is_capturing(stream), purpose,
          " synchronizes, so it cannot be used during CUDA graph capture");
  arch::check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, stream),
                   "copying");
  arch::check_cuda(cudaStreamSynchronize(stream), "waiting for a stream");
}

}  // namespace bitlane
