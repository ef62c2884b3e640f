#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "bitlane/core/integers.h"
#include "bitlane/core/tensor.h"

namespace bitlane {

/// A bump allocator of aligned buffers in a workspace. With a null `memory`, it only accumulates
/// sizes, so the code that allocates the buffers also computes the workspace size.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Arena(void* memory = nullptr)
      : start_(round_up(reinterpret_cast<std::uintptr_t>(memory), kAlignment)) {}

  template <class Element = char>
  Element* allocate(std::size_t count) {
    const std::size_t bytes = round_up(count * sizeof(Element), kAlignment);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a size query must not offset a null pointer.
    return reinterpret_cast<Element*>(start_ +
                                      std::exchange(allocated_bytes_, allocated_bytes_ + bytes));
  }

  TensorView allocate(DType dtype, Device device, const Extents& shape) {
    return TensorView::dense(allocate(shape.product() * size_of(dtype)), dtype, device, shape);
  }

  /// Returns the workspace size for the buffers allocated so far, including the padding needed to
  /// align any base address.
  [[nodiscard]] std::size_t bytes() const { return allocated_bytes_ + kAlignment; }

 private:
  std::uintptr_t start_;
  std::size_t allocated_bytes_ = 0;
};

}  // namespace bitlane
