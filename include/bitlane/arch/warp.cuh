#pragma once

#include "bitlane/core/macros.h"

namespace bitlane::arch {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

BITLANE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

template <class Value>
BITLANE_DEVICE Value shuffle_index(Value value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

/// Returns the warp's index in its CTA. The shuffle proves to the compiler that the index is
/// warp-uniform, which moves all values derived from it to uniform registers.
BITLANE_DEVICE int warp_index() {
  return shuffle_index(static_cast<int>(threadIdx.x / kWarpSize), 0);
}

/// Returns `value` through a shuffle that the optimizer cannot analyze. The compiler then keeps the
/// result in a register instead of recomputing it in every loop iteration.
BITLANE_DEVICE int make_opaque(int value) { return shuffle_index(value, lane_index()); }

/// Returns the lane index in a form that prevents hoisting values derived from it out of a loop. An
/// epilogue's many addresses would otherwise occupy registers during the main loop.
BITLANE_DEVICE int get_opaque_lane_index() { return make_opaque(lane_index()) & (kWarpSize - 1); }

/// Returns `address`, and prevents the compiler from recomputing it from its terms at each use.
template <class Element>
BITLANE_DEVICE Element* make_opaque_address(Element* address) {
  asm("" : "+l"(address));
  return address;
}

/// Reduces `value` with `combine` over each aligned group of `Lanes` lanes. Every lane of a group
/// receives the result.
template <int Lanes, class Value, class Combine>
BITLANE_DEVICE Value reduce_lanes(Value value, Combine combine) {
  BITLANE_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// An inclusive scan: lane i receives the reduction of `value` over lanes 0 to i.
template <class Value, class Combine>
BITLANE_DEVICE Value scan_lanes(Value value, Combine combine) {
  BITLANE_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Value prefix = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(prefix, value);
  }
  return value;
}

}  // namespace bitlane::arch
