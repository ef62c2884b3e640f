// Device code that the producer kernels share.
#pragma once

#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/warp.cuh"
#include "bitlane/producers/output.h"

namespace bitlane::producers {

/// The size of the aligned lane group that holds the chunks of one blockwise FP8 scale.
inline constexpr int kLanesPerScale = Fp8BlockSink::kChunksPerScale;

BITLANE_DEVICE std::uint32_t get_linear_thread_index() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

/// Waits for the previous kernel (PDL), then allows the next kernel to start its prologue.
BITLANE_DEVICE void pdl_wait_and_launch_dependents() {
  arch::pdl_wait();
  arch::pdl_launch_dependents();
}

/// CTAs with `blockIdx.x >= compute_block_count` call this to perform the metadata writes of
/// `output`, one per thread, concurrently with the compute CTAs.
BITLANE_DEVICE void write_scale_metadata(const Output& output, std::uint32_t compute_block_count) {
  const std::uint32_t block_threads = blockDim.x * blockDim.y * blockDim.z;
  const std::uint32_t metadata_index =
      (blockIdx.x - compute_block_count) * block_threads + get_linear_thread_index();
  pdl_wait_and_launch_dependents();
  if (metadata_index < output.get_metadata_write_count())
    output.write_metadata_item(metadata_index);
}

/// The chunks that one thread holds. A chunk whose `in_bounds` is false duplicates an in-bounds
/// chunk and is not stored.
template <int Count, class Coord>
struct ChunkRegisters {
  Coord coords[Count];
  bool in_bounds[Count];
  Chunk chunks[Count];

  /// Returns a functor that takes `visit` and calls `visit(coord, chunk)` for each chunk.
  BITLANE_DEVICE auto make_chunk_visitor() {
    return [this](auto visit) {
      BITLANE_UNROLL
      for (int chunk_index = 0; chunk_index < Count; ++chunk_index)
        visit(coords[chunk_index], chunks[chunk_index]);
    };
  }

  /// Encodes and stores the in-bounds chunks. All lanes of the warp must call this.
  BITLANE_DEVICE void store(const Output& output, float loaded_scale) {
    output.prepare(make_chunk_visitor());
    output.with_sink(loaded_scale, [&]<class Sink>(const Sink& sink) {
      BITLANE_UNROLL
      for (int chunk_index = 0; chunk_index < Count; ++chunk_index) {
        if constexpr (Sink::kChunksPerScale == 1) {
          if (in_bounds[chunk_index]) sink.store(coords[chunk_index], chunks[chunk_index]);
        } else {
          const float chunk_amax = in_bounds[chunk_index] ? chunks[chunk_index].amax() : 0.0F;
          const float amax = arch::reduce_lanes<kLanesPerScale>(chunk_amax, arch::max_or_nan);
          if (in_bounds[chunk_index]) sink.store(coords[chunk_index], chunks[chunk_index], amax);
        }
      }
    });
  }
};

}  // namespace bitlane::producers
