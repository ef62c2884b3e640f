#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "bitlane/arch/math.h"

namespace bitlane {

/// `kQuickGelu` computes x * sigmoid(1.702 * x).
enum class Activation : std::uint8_t { kNone, kSilu, kGelu, kGeluTanh, kRelu2, kQuickGelu };

namespace producers {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

struct Identity {
  BITLANE_HOST_DEVICE float operator()(float x) const { return x; }
};

struct Relu2 {
  BITLANE_HOST_DEVICE float operator()(float x) const {
    const float positive = arch::max_or_nan(x, 0.0F);
    return positive * positive;
  }
};

// `Swish` and `GeluTanh` avoid the hardware tanh instruction, whose absolute error would exceed
// their small results for negative x.

/// Computes x * sigmoid(slope * x).
struct Swish {
  float slope = 1;

  BITLANE_HOST_DEVICE float operator()(float x) const {
    return x * arch::reciprocal_of_one_plus_exp2(-kLog2E * slope * x);
  }
};

/// Computes x (1 + tanh(z)) / 2 = x sigmoid(2 z), where z = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  BITLANE_HOST_DEVICE float operator()(float x) const {
    constexpr float kLinear = -2 * 0.7978845608F * kLog2E;
    constexpr float kCubic = kLinear * 0.044715F;
    return x * arch::reciprocal_of_one_plus_exp2(x * (kLinear + kCubic * (x * x)));
  }
};

struct Gelu {
  BITLANE_HOST_DEVICE float operator()(float x) const {
    return 0.5F * x * erfcf(x * (-0.5F * std::numbers::sqrt2_v<float>));
  }
};

/// The clamping that some models apply before a gated activation: gate becomes min(gate, limit),
/// and up becomes clamp(up, -limit, limit) + up_offset. A `limit` of 0 disables it.
struct GateClamp {
  float limit;
  float up_offset;

  [[nodiscard]] BITLANE_HOST_DEVICE bool is_enabled() const { return limit != 0; }
  [[nodiscard]] BITLANE_HOST_DEVICE float apply_to_gate(float x) const {
    return -arch::max_or_nan(-x, -limit);
  }
  [[nodiscard]] BITLANE_HOST_DEVICE float apply_to_up(float x) const {
    return arch::clamp_or_nan(x, limit) + up_offset;
  }
};

/// Calls `callback(functor)` with the functor for `activation`. One uniform branch around a
/// thread's work is cheaper than instantiating every kernel for each activation.
template <class Callback>
BITLANE_HOST_DEVICE void with_activation(Activation activation, Callback callback) {
  if (activation == Activation::kNone) return callback(Identity{});
  if (activation == Activation::kSilu || activation == Activation::kQuickGelu) {
    return callback(Swish{activation == Activation::kSilu ? 1.0F : 1.702F});
  }
  if (activation == Activation::kGeluTanh) return callback(GeluTanh{});
  if (activation == Activation::kRelu2) return callback(Relu2{});
  callback(Gelu{});
}

}  // namespace producers
}  // namespace bitlane
