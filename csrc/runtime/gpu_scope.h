#pragma once

#include <cstddef>

#include "bitlane/core/gpu.h"
#include "bitlane/core/tensor.h"

struct CUctx_st;

namespace bitlane {

bool is_capturing(Stream stream);

/// Makes a CUDA device current for the lifetime of the object. In a build without CUDA, the
/// constructor throws.
class GpuScope {
 public:
  explicit GpuScope(Device device);
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }

  /// Copies `bytes` bytes to the host and synchronizes `stream`. If `stream` is capturing, throws
  /// an error that names `purpose`.
  void download(void* destination, const void* source, std::size_t bytes, Stream stream,
                const char* purpose) const;

  void zero(void* data, std::size_t bytes, Stream stream) const;
  void copy(void* destination, const void* source, std::size_t bytes, Stream stream) const;

 private:
  const Gpu* gpu_ = nullptr;
  CUctx_st* previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace bitlane
