#pragma once

#include "bitlane/producers/kernel_common.cuh"
#include "bitlane/producers/repacking.h"

namespace bitlane::producers {

inline constexpr int kRepackTiles = 4;

/// Each CTA processes `kRepackTiles` consecutive weight tiles, so that eight lanes cover a whole
/// 128-byte cache line of a row's codes.
static __global__ void repack_kernel(const __grid_constant__ RepackParams params) {
  const std::uint32_t weight_tile = blockIdx.x * kRepackTiles + threadIdx.x / 2 % kRepackTiles;
  const std::uint32_t unit = threadIdx.x / (2 * kRepackTiles) * 2 + threadIdx.x % 2;
  pdl_wait_and_launch_dependents();
  if (weight_tile < params.count_weight_tiles()) params.repack_unit(weight_tile, unit);
}

}  // namespace bitlane::producers
