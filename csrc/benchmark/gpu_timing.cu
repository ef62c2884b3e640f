#include <cstddef>

#include "benchmark/cuda_handles.h"
#include "benchmark/timing_runs.h"

namespace bitlane::harness {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;

/// Reads `source`, and with `Copy` writes it to `destination`. Without `Copy` it stores only
/// all-zero vectors, which prevents the compiler from eliminating the loads.
template <bool Copy>
__global__ void stream_kernel(const uint4* source, uint4* destination) {
  const std::size_t first = std::size_t{blockIdx.x} * kThreads * kVectorsPerThread + threadIdx.x;
  uint4 vectors[kVectorsPerThread];
  for (std::size_t index = 0; index < kVectorsPerThread; ++index)
    vectors[index] = source[first + index * kThreads];
  for (std::size_t index = 0; index < kVectorsPerThread; ++index) {
    const uint4 value = vectors[index];
    if (Copy || (value.x | value.y | value.z | value.w) == 0)
      destination[first + index * kThreads] = value;
  }
}

}  // namespace

Stopwatch make_gpu_stopwatch(Stream stream) {
  return [stream](const auto& warmup, const auto& work) {
    const auto create = [](cudaEvent_t* event) { return cudaEventCreate(event); };
    const auto start = make_unique_handle(cudaEventDestroy, create);
    const auto stop = make_unique_handle(cudaEventDestroy, create);
    warmup();
    arch::check_cuda(cudaEventRecord(start.get(), stream), "recording an event");
    work();
    arch::check_cuda(cudaEventRecord(stop.get(), stream), "recording an event");
    arch::check_cuda(cudaEventSynchronize(stop.get()), "running the timed work");
    float milliseconds = 0;
    arch::check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()),
                     "reading an event");
    return 1000.0 * milliseconds;
  };
}

Bandwidth measure_bandwidth() {
  constexpr std::size_t kBytes = std::size_t{1} << 30;
  const auto source = allocate_device_memory(kBytes);
  const auto destination = allocate_device_memory(kBytes);
  arch::check_cuda(cudaMemset(source.get(), 0x5A, kBytes), "filling memory");
  const auto replay = [&](int copy) {
    auto* kernel = copy != 0 ? stream_kernel<true> : stream_kernel<false>;
    kernel<<<kBytes / sizeof(uint4) / kVectorsPerThread / kThreads, kThreads>>>(
        static_cast<const uint4*>(source.get()), static_cast<uint4*>(destination.get()));
    arch::check_cuda(cudaGetLastError(), "launching a kernel");
  };
  const std::vector<double> times = time_in_runs(replay, 2, make_gpu_stopwatch(nullptr), false);
  return {kBytes / times[0], 2 * kBytes / times[1]};
}

}  // namespace bitlane::harness
