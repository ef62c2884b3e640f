#pragma once

#include <array>
#include <cstdint>

#include "bitlane/producers/kernel_common.cuh"
#include "bitlane/producers/params.h"

namespace bitlane::producers {

/// Returns the sum of `value` over the threads with the same `threadIdx.y`, added in a fixed order.
/// A row's threads form whole groups of `kLanesPerScale` lanes but need not form whole warps, so
/// few threads are idle at irregular widths.
BITLANE_DEVICE float sum_over_row(float value, float* partial_sums) {
  const auto add = [](float a, float b) { return a + b; };
  const std::uint32_t lane_group_count = blockDim.x / kLanesPerScale;
  partial_sums += threadIdx.y * lane_group_count;
  value = arch::reduce_lanes<kLanesPerScale>(value, add);
  if (threadIdx.x % kLanesPerScale == 0) partial_sums[threadIdx.x / kLanesPerScale] = value;
  __syncthreads();
  float sum = 0;
  BITLANE_NO_UNROLL
  for (std::uint32_t lane_group = threadIdx.x % kLanesPerScale; lane_group < lane_group_count;
       lane_group += kLanesPerScale) {
    sum += partial_sums[lane_group];
  }
  return arch::reduce_lanes<kLanesPerScale>(sum, add);
}

/// Returns the `fetch` functor for `source`. With `Preload`, the terms of the thread's only chunk,
/// at `coord`, are loaded immediately. Otherwise each term is loaded on use.
template <bool Preload, class Source>
BITLANE_DEVICE auto make_term_fetcher(const Source& source, BatchPosition coord) {
  if constexpr (Preload) {
    std::array<typename Source::PackedChunk, kGate> terms;
    BITLANE_UNROLL
    for (int term_index = 0; term_index < kGate; ++term_index) {
      if (source.has_term(TermIndex(term_index)))
        terms[term_index] = source.load_term(TermIndex(term_index), coord);
    }
    return [terms](TermIndex term_index, BatchPosition) { return terms[term_index]; };
  } else {
    return [&source](TermIndex term_index, BatchPosition chunk_coord) {
      return source.load_term(term_index, chunk_coord);
    };
  }
}

/// The register limit of `row_kernel`. Rows with few loads are bound by occupancy, which justifies
/// spilling a few registers.
template <int Chunks, bool HasResidual>
inline constexpr int kRowRegisters =
    std::array{96, HasResidual ? 80 : 64, HasResidual ? 112 : 80, 128}[Chunks - 1];

/// Each row stays in the registers of `blockDim.x` threads, and a CTA processes `blockDim.y` rows.
/// With `Chunks == 1` there are enough registers to load all operands together, so the memory
/// latency is exposed only once.
template <int Chunks, class Source>
__global__ void __maxnreg__((kRowRegisters<Chunks, Source::kHasResidual>))
    row_kernel(const __grid_constant__ RowNormParams<Source> params,
               const std::uint32_t compute_block_count) {
  __shared__ float partial_sums[2][kRowKernelThreads / kLanesPerScale];
  if (blockIdx.x >= compute_block_count)
    return write_scale_metadata(params.output, compute_block_count);
  const Source& source = params.source;

  const std::uint32_t unclamped_row = blockIdx.x * blockDim.y + threadIdx.y;
  const std::uint32_t row = min(unclamped_row, params.rows - 1);
  const std::uint32_t batch_index = source.get_batch_item(row);
  ChunkRegisters<Chunks, BatchPosition> registers;
  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
    const std::uint32_t column = (chunk_index * blockDim.x + threadIdx.x) * kChunkSize;
    registers.in_bounds[chunk_index] = unclamped_row < params.rows && column < params.width;
    registers.coords[chunk_index] = {{row, min(column, params.width - kChunkSize)}, batch_index};
  }

  pdl_wait_and_launch_dependents();
  typename Source::Loaded loaded[Chunks];
  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index)
    loaded[chunk_index] = source.load(registers.coords[chunk_index]);
  const float scale = params.output.global_scale.load();
  const auto fetch = make_term_fetcher<Chunks == 1>(source, registers.coords[0]);
  if (source.should_copy_gate()) {
    BITLANE_UNROLL
    for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
      if (registers.in_bounds[chunk_index]) source.copy_gate(registers.coords[chunk_index]);
    }
  }

  BITLANE_UNROLL
  for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
    registers.chunks[chunk_index] =
        source.transform(loaded[chunk_index], registers.coords[chunk_index], fetch);
    if (registers.in_bounds[chunk_index])
      source.store_residual(registers.coords[chunk_index], registers.chunks[chunk_index]);
  }
  int reduction_index = 0;
  params.normalize_row(registers.chunks, [&](auto reduce_chunk) {
    float sum = 0;
    BITLANE_UNROLL
    for (int chunk_index = 0; chunk_index < Chunks; ++chunk_index) {
      const float chunk_sum = reduce_chunk(registers.chunks[chunk_index]);
      if (registers.in_bounds[chunk_index]) sum += chunk_sum;
    }
    return sum_over_row(sum, partial_sums[reduction_index++]);
  });
  source.modulate(registers.make_chunk_visitor(), fetch);
  registers.store(params.output, scale);
}

}  // namespace bitlane::producers
