#pragma once

#include <cmath>
#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "bitlane/producers/kernel_common.cuh"

namespace bitlane::gemm::kernel {

inline constexpr int kRotationThreads = 256;

/// Applies the Hadamard rotation of rotated weights to 16-bit activations, with one CTA per row.
/// Rounding the rotated values to bf16 would add as much error as rounding the GEMM's output does,
/// so `output` is fp16, and `scales` receives a power-of-two factor per row that keeps the values
/// in the fp16 range. If `end_row` is not null, the rows of `input` from `*end_row - first_row` on
/// are uninitialized and are treated as zeros.
template <class Element>
__global__ void __launch_bounds__(kRotationThreads)
    rotate_rows_kernel(const Rows input, const Rows output, float* const scales,
                       const std::uint32_t width, const std::int32_t* const end_row,
                       const int first_row) {
  using producers::Chunk, producers::kChunkSize, producers::PackedVector;
  using Reduce = cub::BlockReduce<float, kRotationThreads>;
  __shared__ typename Reduce::TempStorage reduction_storage;
  __shared__ float inverse_scale;
  producers::pdl_wait_and_launch_dependents();
  const bool is_valid_row =
      end_row == nullptr || first_row + static_cast<int>(blockIdx.x) < *end_row;
  const auto for_each_chunk = [&](auto visit) {
    for (producers::Position position{blockIdx.x, threadIdx.x * kChunkSize};
         position.column < width; position.column += kRotationThreads * kChunkSize) {
      visit(position,
            is_valid_row ? PackedVector<Element>::load(input, position).widen() : Chunk{});
    }
  };

  float amax = 0;
  for_each_chunk(
      [&](producers::Position, const Chunk& chunk) { amax = fmaxf(amax, chunk.amax()); });
  amax = Reduce(reduction_storage).Reduce(amax, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) {
    // The scaled magnitudes are below 2^13, and the rotation multiplies them by at most 4.
    const int exponent = ilogbf(fminf(fmaxf(amax, 0x1p-100F), 0x1p127F)) - 12;
    scales[blockIdx.x] = ldexpf(1.0F, exponent);
    inverse_scale = ldexpf(1.0F, -exponent);
  }
  __syncthreads();
  for_each_chunk([&](producers::Position position, Chunk chunk) {
    chunk.multiply(inverse_scale);
    formats::rotate(chunk.values);
    PackedVector<formats::Float16>::narrow(chunk).store(output, position);
  });
}

}  // namespace bitlane::gemm::kernel
