#pragma once

#include <cstdint>
#include <random>
#include <type_traits>
#include <vector>

#include "bitlane/formats/elements.h"

namespace bitlane::harness {

/// Returns `count` normally distributed values, seeded with `count`. Long vectors repeat with a
/// prime period, which is fast to generate and still exposes an incorrect stride.
template <class Element>
std::vector<Element> make_random_values(std::int64_t count, float mean, float deviation) {
  constexpr std::int64_t kPeriod = 100003;
  std::mt19937 generator(count);
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<Element> values(count);
  for (std::int64_t index = 0; index < count; ++index) {
    if (index >= kPeriod) {
      values[index] = values[index - kPeriod];
    } else if constexpr (std::is_same_v<Element, float>) {
      values[index] = normal(generator);
    } else {
      values[index] = formats::narrow<Element>(normal(generator));
    }
  }
  return values;
}

}  // namespace bitlane::harness
