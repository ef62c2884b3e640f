#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>
#include <type_traits>

#include "bitlane/producers/kernel_common.cuh"
#include "bitlane/producers/params.h"
#include "bitlane/producers/sources.h"

namespace bitlane::producers {

inline constexpr int kElementwiseThreads = 128;

/// The threads of all rows share one linear index, so few threads are idle at any width. A thread's
/// chunks are in the same row, `threads_per_row` chunks apart, and share their address arithmetic.
template <int Chunks, class Source>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(const __grid_constant__ ElementwiseParams<Source> params,
                       const cutlass::FastDivmod threads_per_row,
                       const std::uint32_t compute_block_count) {
  if (blockIdx.x >= compute_block_count)
    return write_scale_metadata(params.output, compute_block_count);
  Position coords[Chunks];
  bool in_bounds[Chunks];
  const std::uint32_t thread_index = blockIdx.x * kElementwiseThreads + threadIdx.x;
  const std::uint32_t row = threads_per_row.div(static_cast<int>(thread_index));
  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
    const std::uint32_t column =
        (thread_index + (chunk_index - row) * threads_per_row.divisor) * kChunkSize;
    in_bounds[chunk_index] = row < params.rows && column < params.width;
    coords[chunk_index] = {min(row, params.rows - 1), min(column, params.width - kChunkSize)};
  }

  if constexpr (std::is_same_v<Source, Fp4Source>) {
    if (params.launches_dependents_early) {
      arch::pdl_launch_dependents();
      arch::prefetch_to_l2(
          params.source.codes.template at<std::uint8_t>(coords[0].row, coords[0].column / 2));
      arch::prefetch_to_l2(params.source.scales.at(coords[0].row, coords[0].column / kChunkSize));
    }
  }
  pdl_wait_and_launch_dependents();
  typename Source::Loaded loaded[Chunks];
  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index)
    loaded[chunk_index] = params.source.load(coords[chunk_index]);
  const float scale = params.output.global_scale.load();
  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
    ChunkRegisters<1, Position>{{coords[chunk_index]},
                                {in_bounds[chunk_index]},
                                {params.source.transform(loaded[chunk_index])}}
        .store(params.output, scale);
  }
}

}  // namespace bitlane::producers
