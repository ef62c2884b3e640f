#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "bitlane/core/tensor.h"

namespace bitlane::self_check {

/// A non-blocking stream on the current device, which owns its allocations. It waits for no other
/// stream, and does not invalidate another thread's graph capture.
class SideStream {
 public:
  explicit SideStream(Device device);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream();

  [[nodiscard]] Stream get() const { return stream_; }

  void* allocate(std::size_t bytes);

  // Both copies require contiguous tensors.
  TensorView upload(const TensorView& host_tensor);
  void download(const TensorView& device_tensor, const TensorView& host_tensor) const;

 private:
  Device device_;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  Stream stream_ = nullptr;
  std::vector<void*> allocations_;
};

}  // namespace bitlane::self_check
