#pragma once

#include <cstdint>

#include "bitlane/core/macros.h"

namespace bitlane {

/// A kernel's view of a tensor: uniformly strided rows of contiguous elements. The row pitch in
/// bytes must fit in 32 bits, so that computing an address takes two multiply-adds.
struct Rows {
  void* data = nullptr;
  std::uint32_t stride = 0;  ///< The row stride, in elements

  template <class Element>
  [[nodiscard]] BITLANE_HOST_DEVICE Element* at(std::uint32_t row, std::uint32_t column) const {
    const std::uint32_t pitch = stride * sizeof(Element);
    return reinterpret_cast<Element*>(static_cast<char*>(data) + std::uint64_t{row} * pitch) +
           column;
  }
};

}  // namespace bitlane
