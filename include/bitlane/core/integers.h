#pragma once

#include "bitlane/core/macros.h"

namespace bitlane {

template <class Integer, class Divisor>
BITLANE_HOST_DEVICE constexpr Integer ceil_div(Integer value, Divisor divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer, class Divisor>
BITLANE_HOST_DEVICE constexpr Integer round_up(Integer value, Divisor multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace bitlane
