#pragma once

#include <climits>
#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/warp.cuh"
#include "bitlane/formats/elements.h"
#include "bitlane/moe/params.h"

namespace bitlane::moe_layer {

inline constexpr int kRouteWarps = 4;

/// An order-preserving encoding of logits as unsigned integers, for which the warp-wide maximum is
/// a single instruction.
struct LogitKey {
  static constexpr std::uint32_t kExcluded = 0;  ///< Less than the key of minus infinity
  static constexpr std::uint32_t kSign = 0x80000000U;

  /// Adding 0 converts -0 to +0, and any NaN to the GPU's canonical NaN, 0x7FFFFFFF.
  BITLANE_DEVICE static std::uint32_t encode(float logit) {
    const std::uint32_t bits = __float_as_uint(__fadd_rn(logit, 0.0F));
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  }

  BITLANE_DEVICE static float decode(std::uint32_t key) {
    return __uint_as_float((key & kSign) != 0 ? key ^ kSign : ~key);
  }
};

template <class Element>
BITLANE_DEVICE float read_logit(const RouteParams& params, int token, int expert) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return *params.logits.at<float>(token, expert);
  } else {
    return widen(*params.logits.at<Element>(token, expert));
  }
}

BITLANE_DEVICE void write_weight(const RouteParams& params, int token, int topk_index,
                                 float weight) {
  if (params.weight_encoding == producers::Encoding::kFloat32) {
    *params.weights.at<float>(token, topk_index) = weight;
  } else if (params.weight_encoding == producers::Encoding::kFloat16) {
    *params.weights.at<formats::Float16>(token, topk_index) =
        formats::narrow<formats::Float16>(weight);
  } else {
    *params.weights.at<formats::BFloat16>(token, topk_index) =
        formats::narrow<formats::BFloat16>(weight);
  }
}

struct TopKEntry {
  std::uint32_t key = LogitKey::kExcluded;
  int id = 0;
};

/// Removes the warp's largest key from `keys`, and returns it with its expert id to all lanes. Ties
/// go to the lowest id.
template <int LaneExperts>
BITLANE_DEVICE TopKEntry pop_max_key(std::uint32_t (&keys)[LaneExperts]) {
  const int lane = arch::lane_index();
  TopKEntry lane_entry;
  BITLANE_UNROLL
  for (int item = 0; item < LaneExperts; ++item) {
    if (keys[item] > lane_entry.key) lane_entry = {keys[item], item * arch::kWarpSize + lane};
  }
  const std::uint32_t key = __reduce_max_sync(arch::kAllLanes, lane_entry.key);
  const int id =
      __reduce_min_sync(arch::kAllLanes, lane_entry.key == key ? lane_entry.id : INT_MAX);
  BITLANE_UNROLL
  for (int item = 0; item < LaneExperts; ++item) {
    if (item * arch::kWarpSize + lane == id) keys[item] = LogitKey::kExcluded;
  }
  return {key, id};
}

/// Computes the top-k experts and their softmax weights, with one warp per token. Lane i loads the
/// logits of experts i, i + 32, ..., and writes top-k entry i.
template <class Element, int LaneExperts>
__global__ void __launch_bounds__(kRouteWarps* arch::kWarpSize)
    route_kernel(const __grid_constant__ RouteParams params) {
  const int token = static_cast<int>(blockIdx.x) * kRouteWarps + arch::warp_index();
  const int lane = arch::lane_index();
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  if (token >= params.tokens) return;

  std::uint32_t keys[LaneExperts];
  BITLANE_UNROLL
  for (int item = 0; item < LaneExperts; ++item) {
    const int expert = item * arch::kWarpSize + lane;
    keys[item] = expert < params.experts
                     ? LogitKey::encode(read_logit<Element>(params, token, expert))
                     : LogitKey::kExcluded;
  }

  TopKEntry lane_entry;
  for (int topk_index = 0; topk_index < params.top_k; ++topk_index) {
    const TopKEntry entry = pop_max_key(keys);
    if (lane == topk_index) lane_entry = entry;
  }

  const float max_logit = LogitKey::decode(arch::shuffle_index(lane_entry.key, 0));
  const auto compute_exp = [&](std::uint32_t key) {
    return key == LogitKey::kExcluded ? 0.0F : expf(LogitKey::decode(key) - max_logit);
  };
  const float lane_exp = compute_exp(lane_entry.key);
  float exp_sum = lane_exp;
  if (!params.normalize) {
    BITLANE_UNROLL
    for (const std::uint32_t key : keys) exp_sum += compute_exp(key);
  }
  exp_sum = arch::reduce_lanes<arch::kWarpSize>(exp_sum, [](float a, float b) { return a + b; });
  if (lane >= params.top_k) return;

  *params.ids.at<std::int64_t>(token, lane) = lane_entry.id;
  write_weight(params, token, lane, lane_exp / exp_sum);
}

}  // namespace bitlane::moe_layer
