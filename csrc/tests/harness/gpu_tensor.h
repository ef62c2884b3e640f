#pragma once

#include <cstddef>
#include <vector>

#include "benchmark/cuda_handles.h"
#include "bitlane/core/tensor.h"

namespace bitlane::harness {

/// A dense tensor on device 0.
class GpuTensor {
 public:
  GpuTensor(DType dtype, const Extents& shape)
      : bytes_(shape.product() * size_of(dtype)),
        memory_(allocate_device_memory(bytes_)),
        view_(TensorView::dense(memory_.get(), dtype, Device{0}, shape)) {}

  /// Uploads `values`, whose size in bytes must equal the tensor's.
  template <class Value>
  GpuTensor(DType dtype, const Extents& shape, const std::vector<Value>& values)
      : GpuTensor(dtype, shape) {
    require(values.size() * sizeof(Value) == bytes_,
            "values must have the size of the tensor in bytes");
    arch::check_cuda(cudaMemcpy(memory_.get(), values.data(), bytes_, cudaMemcpyHostToDevice),
                     "copying");
  }

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] void* get_workspace_pointer(std::size_t bytes) const {
    require(bytes <= bytes_, "the call needs ", bytes, " bytes of workspace, got ", bytes_);
    return view_.data;
  }

  /// Synchronizes the device and copies the tensor to the host.
  template <class Value>
  [[nodiscard]] std::vector<Value> download() const {
    std::vector<Value> values(bytes_ / sizeof(Value));
    arch::check_cuda(cudaDeviceSynchronize(), "running kernels");
    arch::check_cuda(cudaMemcpy(values.data(), memory_.get(), bytes_, cudaMemcpyDeviceToHost),
                     "copying");
    return values;
  }

 private:
  std::size_t bytes_;
  UniqueHandle<void*> memory_;
  TensorView view_;
};

}  // namespace bitlane::harness
