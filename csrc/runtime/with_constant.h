#pragma once

#include <type_traits>

namespace bitlane {

/// Calls `callback(std::integral_constant<int, value>{})`, where `value` is in [0, Count).
template <int Count, class Callback>
void with_constant(int value, Callback callback) {
  if constexpr (Count > 1) {
    if (value < Count - 1) return with_constant<Count - 1>(value, callback);
  }
  callback(std::integral_constant<int, Count - 1>{});
}

}  // namespace bitlane
