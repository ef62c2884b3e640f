#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "bitlane/arch/copy.cuh"
#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/warp.cuh"
#include "bitlane/formats/elements.h"
#include "bitlane/moe/params.h"

namespace bitlane::moe_layer {

inline constexpr int kCombineThreads = 128;
inline constexpr int kThreadColumns = 8;
/// The number of lanes that read one cache line of a result row. Each of these lanes also loads the
/// sorted row index and routing weight of one expanded row, and broadcasts them to the others.
inline constexpr int kLineLanes = kLineColumns / kThreadColumns;

BITLANE_DEVICE float load_routing_weight(const CombineParams& params, int token, int topk_index) {
  using producers::Encoding;
  if (params.weight_encoding == Encoding::kFloat32)
    return __ldcg(params.weights.at<float>(token, topk_index));
  const std::uint16_t bits = __ldcg(params.weights.at<std::uint16_t>(token, topk_index));
  return params.weight_encoding == Encoding::kFloat16 ? widen(formats::Float16{bits})
                                                      : widen(formats::BFloat16{bits});
}

/// Sums each token's weighted expert results in fp32, in top-k order. `row_threads`, the number of
/// threads per token, must cover whole cache lines. `params.rows` and `params.weights` are written
/// before the previous kernel, so they are loaded before the PDL wait, bypassing the L1 cache.
template <class Element>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineParams params,
                   const cutlass::FastDivmod row_threads) {
  arch::pdl_launch_dependents();
  const auto thread = static_cast<int>(blockIdx.x * kCombineThreads + threadIdx.x);
  const int token = row_threads.div(thread);
  const int column = (thread - token * row_threads.divisor) * kThreadColumns;
  const bool in_bounds = token < params.tokens && column < params.width;
  const auto broadcast_from_lane = [](auto value, int item) {
    return __shfl_sync(arch::kAllLanes, value, item, kLineLanes);
  };

  // Discarding the results that are still in L2 avoids their write-back to global memory. It is
  // slow on a cache line whose load is in flight, so call this only after the values are used.
  int lane_row = kNonLocalExpert;
  const auto discard_results = [&] {
    __syncwarp();
    if (lane_row == kNonLocalExpert) return;
    arch::discard_l2_line(
        params.results.at<formats::BFloat16>(lane_row, column / kLineColumns * kLineColumns));
  };

  float accum[kThreadColumns] = {};
  BITLANE_NO_UNROLL
  for (int topk_begin = 0; topk_begin < params.top_k; topk_begin += kLineLanes) {
    discard_results();
    const int topk_index = topk_begin + arch::lane_index() % kLineLanes;
    lane_row = kNonLocalExpert;
    float lane_weight = 0;
    if (token < params.tokens && topk_index < params.top_k) {
      lane_row = __ldcg(params.rows + token * params.top_k + topk_index);
      lane_weight = load_routing_weight(params, token, topk_index);
    }
    if (lane_row == kNonLocalExpert) lane_weight = 0;
    arch::pdl_wait();

    uint4 results[kLineLanes] = {};
    BITLANE_UNROLL
    for (int item = 0; item < kLineLanes; ++item) {
      const int row = broadcast_from_lane(lane_row, item);
      if (in_bounds && row != kNonLocalExpert) {
        results[item] =
            __ldcg(reinterpret_cast<uint4*>(params.results.at<formats::BFloat16>(row, column)));
      }
    }
    BITLANE_UNROLL
    for (int item = 0; item < kLineLanes; ++item) {
      const float weight = broadcast_from_lane(lane_weight, item);
      const auto& [x, y, z, w] = results[item];
      const std::uint32_t pairs[] = {x, y, z, w};
      BITLANE_UNROLL
      for (int index = 0; index < kThreadColumns; index += 2) {
        const formats::FloatPair values = formats::BFloat16::unpack(pairs[index / 2]);
        accum[index] += weight * values.first;
        accum[index + 1] += weight * values.second;
      }
    }
  }
  if (in_bounds) {
    *reinterpret_cast<uint4*>(params.out.at<Element>(token, column)) = {
        Element::pack(accum[0], accum[1]), Element::pack(accum[2], accum[3]),
        Element::pack(accum[4], accum[5]), Element::pack(accum[6], accum[7])};
  }
  discard_results();
}

}  // namespace bitlane::moe_layer
