#pragma once

#include <cstdint>

#include "bitlane/producers/kernel_common.cuh"
#include "bitlane/producers/params.h"

namespace bitlane::producers {

inline constexpr int kChannelKernelThreads = 512;
/// The shared memory stride, in `ChannelAffine` elements, between groups of 16 channels. The
/// padding avoids bank conflicts.
inline constexpr int kAffinePitch = kChunkSize + 2;

/// Each thread holds one `ChannelPatch`. `threadIdx.y` selects its channels, and `threadIdx.x` and
/// `threadIdx.z` select its positions. The CTA shape therefore determines the length of a warp's
/// contiguous accesses in both the channels-first and the channels-last layout.
template <int Positions, class Element, bool ToPlanes>
__global__ void __maxnreg__(Positions == 4 ? 80 : 64)
    channel_kernel(const __grid_constant__ ChannelNormParams<Element, ToPlanes> params,
                   const std::uint32_t compute_block_count) {
  extern __shared__ __align__(16) ChannelAffine affine[];
  __shared__ float sums[Positions][kChannelKernelThreads];
  if (blockIdx.x >= compute_block_count)
    return write_scale_metadata(params.output, compute_block_count);

  const std::uint32_t first_position =
      ((blockIdx.x * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x) * Positions;
  const bool in_bounds = first_position < params.rows;
  ChannelPatch<Element, Positions> patch(
      params.operands, affine + threadIdx.y * kAffinePitch,
      {in_bounds ? first_position : 0, threadIdx.y * kChunkSize});
  pdl_wait_and_launch_dependents();
  patch.load();
  for (std::uint32_t channel = get_linear_thread_index(); channel < blockDim.y * kChunkSize;
       channel += blockDim.x * blockDim.y * blockDim.z) {
    affine[channel / kChunkSize * kAffinePitch + channel % kChunkSize] =
        params.operands.template load_affine<Element>(channel);
  }
  const float scale = params.output.global_scale.load();
  BITLANE_UNROLL
  for (int position = 0; position < Positions; ++position) {
    sums[position][get_linear_thread_index()] = patch.sum_of_squares(position);
  }
  __syncthreads();

  // The inverse RMS of each position overwrites that position's first partial sum.
  const std::uint32_t sum_index = threadIdx.z * blockDim.y * blockDim.x + threadIdx.x;
  for (int position = threadIdx.y; position < Positions; position += blockDim.y) {
    float sum = 0;
    for (std::uint32_t channel_group = 0; channel_group < blockDim.y; ++channel_group) {
      sum += sums[position][sum_index + channel_group * blockDim.x];
    }
    sums[position][sum_index] = params.norm.compute_inverse_rms(sum);
  }
  __syncthreads();
  float factors[Positions];
  BITLANE_UNROLL
  for (int position = 0; position < Positions; ++position)
    factors[position] = sums[position][sum_index];
  if (in_bounds) params.store(patch, factors, scale);
}

}  // namespace bitlane::producers
