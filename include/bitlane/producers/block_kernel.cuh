#pragma once

#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "bitlane/producers/kernel_common.cuh"
#include "bitlane/producers/params.h"

namespace bitlane::producers {

inline constexpr int kBlockKernelThreads = 256;

/// Each CTA holds one square quantization block in registers, reduces its amax and quantizes it.
template <class Source, class Sink>
__global__ void __launch_bounds__(kBlockKernelThreads)
    block_kernel(const __grid_constant__ BlockParams<Source, Sink> params) {
  constexpr int kRowsPerPass = kBlockKernelThreads / Sink::kChunksPerScale;
  constexpr int kPasses = Sink::Format::kSize / kRowsPerPass;
  using Reduce = cub::BlockReduce<float, kBlockKernelThreads>;
  __shared__ typename Reduce::TempStorage reduction;
  __shared__ float scale;

  const auto block = params.get_block(blockIdx.x);
  const auto get_coord = [&](int pass) {
    return Position{block.first.row + pass * kRowsPerPass + threadIdx.x / Sink::kChunksPerScale,
                    block.first.column + threadIdx.x % Sink::kChunksPerScale * kChunkSize};
  };
  const auto is_in_bounds = [&](Position coord) {
    return coord.row < block.end.row && coord.column < block.end.column;
  };

  pdl_wait_and_launch_dependents();
  typename Source::Loaded loaded[kPasses];
  float amax = 0;
  BITLANE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    // An out-of-bounds chunk reloads the block's first chunk, which does not change the amax.
    loaded[pass] =
        params.source.load(is_in_bounds(get_coord(pass)) ? get_coord(pass) : block.first);
    amax = arch::max_or_nan(amax, params.source.transform(loaded[pass]).amax());
  }
  amax = Reduce(reduction).Reduce(amax, [](float a, float b) { return arch::max_or_nan(a, b); });
  if (threadIdx.x == 0) {
    scale = Sink::Format::compute_scale(amax);
    params.sink.store_scale(block.scale_row, block.first.column / Sink::Format::kSize, scale);
  }
  __syncthreads();
  BITLANE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    if (is_in_bounds(get_coord(pass))) {
      params.sink.store_codes(get_coord(pass), params.source.transform(loaded[pass]), scale);
    }
  }
}

}  // namespace bitlane::producers
