#include "runtime/self_check/side_stream.h"

#include "bitlane/arch/cuda_status.h"

namespace bitlane::self_check {
namespace {

std::size_t count_bytes(const TensorView& tensor) {
  return tensor.shape.product() * size_of(tensor.dtype);
}

}  // namespace

SideStream::SideStream(Device device) : device_(device) {
  arch::check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

SideStream::~SideStream() {
  for (void* memory : allocations_) cudaFreeAsync(memory, stream_);
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

void* SideStream::allocate(std::size_t bytes) {
  void* memory = nullptr;
  arch::check_cuda(cudaMallocAsync(&memory, bytes, stream_), "allocating for bitlane's self-check");
  return allocations_.emplace_back(memory);
}

TensorView SideStream::upload(const TensorView& host_tensor) {
  void* memory = allocate(count_bytes(host_tensor));
  arch::check_cuda(cudaMemcpyAsync(memory, host_tensor.data, count_bytes(host_tensor),
                                   cudaMemcpyHostToDevice, stream_),
                   "copying");
  return TensorView::dense(memory, host_tensor.dtype, device_, host_tensor.shape);
}

void SideStream::download(const TensorView& device_tensor, const TensorView& host_tensor) const {
  arch::check_cuda(cudaMemcpyAsync(host_tensor.data, device_tensor.data, count_bytes(host_tensor),
                                   cudaMemcpyDeviceToHost, stream_),
                   "copying");
  arch::check_cuda(cudaStreamSynchronize(stream_), "running bitlane's self-check");
}

}  // namespace bitlane::self_check
