#pragma once

#include <cstdint>

#include "bitlane/moe/token_chunk.cuh"

namespace bitlane::moe_layer {

/// Quantizes each token and stores it in the sorted row of each of its local experts, for a GEMM
/// that does not gather. `sorted_rows` is `Routing::rows`.
template <int Threads>
__global__ void __launch_bounds__(Threads)
    scatter_kernel(const __grid_constant__ TokenChunk::Params tokens,
                   const std::int32_t* const sorted_rows, const int top_k) {
  constexpr int kLoadsInFlight = 8;
  TokenChunk chunk(tokens, blockIdx.x * Threads + threadIdx.x);
  const std::int32_t* token_rows = sorted_rows + chunk.token() * top_k;
  chunk.prefetch();
  producers::pdl_wait_and_launch_dependents();
  for (int topk_begin = 0; topk_begin < top_k; topk_begin += kLoadsInFlight) {
    int rows[kLoadsInFlight];
    BITLANE_UNROLL
    for (int item = 0; item < kLoadsInFlight; ++item) {
      rows[item] = topk_begin + item < top_k ? token_rows[topk_begin + item] : kNonLocalExpert;
    }
    if (topk_begin == 0) chunk.quantize();
    BITLANE_UNROLL
    for (const int row : rows) {
      if (row != kNonLocalExpert) chunk.store(row);
    }
  }
}

}  // namespace bitlane::moe_layer
