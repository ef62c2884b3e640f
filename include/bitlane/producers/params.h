// Kernel parameters. Each struct pairs a source with an output, and its type selects the kernel
// template.
#pragma once

#include <cstdint>

#include "bitlane/core/integers.h"
#include "bitlane/producers/channel_patch.h"
#include "bitlane/producers/norm_source.h"
#include "bitlane/producers/output.h"

namespace bitlane::producers {

/// Parameters of the element-wise kernel, in which each output chunk depends only on the inputs at
/// its own position.
template <class Source>
struct ElementwiseParams {
  Source source;
  Output output;
  std::uint32_t rows;
  std::uint32_t width;
  /// Triggers the dependent launch before the PDL wait. It is set when unpacking 4-bit operands for
  /// a GEMM in the same call, whose prologue may then run before this kernel does.
  bool launches_dependents_early;
};

struct Norm {
  float reciprocal_count;
  float eps;

  [[nodiscard]] BITLANE_HOST_DEVICE float compute_inverse_rms(float sum_of_squares) const {
    return arch::rsqrt(sum_of_squares * reciprocal_count + eps);
  }
};

/// The maximum number of threads per row, which leaves 128 registers per thread.
inline constexpr int kRowKernelThreads = 512;

/// Parameters of the kernel that normalizes each row: RMSNorm, or LayerNorm with `subtract_mean`.
template <class Source>
struct RowNormParams {
  Source source;
  Output output;
  std::uint32_t rows;
  std::uint32_t width;
  Norm norm;
  bool subtract_mean;

  /// `row_sum(reduce_chunk)` returns the sum of `reduce_chunk(chunk)` over the whole row, of which
  /// `chunks` may be a part. The mean is subtracted first, because E[x^2] - E[x]^2 would suffer
  /// catastrophic cancellation.
  template <class Chunks, class RowSum>
  BITLANE_HOST_DEVICE void normalize_row(Chunks& chunks, RowSum row_sum) const {
    if (subtract_mean) {
      const float sum = row_sum([](const Chunk& chunk) { return chunk.sum(); });
      const float mean = arch::Divisor(static_cast<float>(width)).divide(sum);
      BITLANE_UNROLL
      for (Chunk& chunk : chunks) chunk.update([&](float value) { return value - mean; });
    }
    const float factor = norm.compute_inverse_rms(
        row_sum([](const Chunk& chunk) { return chunk.sum_of_squares(); }));
    BITLANE_UNROLL
    for (Chunk& chunk : chunks) chunk.multiply(factor);
  }
};

/// Parameters of the kernel that normalizes each position of a video across its channels. `rows` is
/// the number of positions in the batch.
template <class Element, bool ToPlanes>
struct ChannelNormParams {
  ChannelOperands operands;
  Output output;
  std::uint32_t rows;
  Norm norm;

  template <int Positions>
  BITLANE_HOST_DEVICE void store(ChannelPatch<Element, Positions>& patch,
                                 float (&factors)[Positions], float loaded_scale) const {
    if constexpr (ToPlanes) {
      patch.store_planes(factors);
    } else {
      patch.store_rows(factors, output, loaded_scale);
    }
  }
};

/// Parameters of blockwise quantization, with one scale per `kSize` x `kSize` block.
template <class Source, class Sink>
struct BlockParams {
  static constexpr std::uint32_t kSize = Sink::Format::kSize;
  Source source;
  Sink sink;
  std::uint32_t matrix_count;
  std::uint32_t matrix_rows;
  std::uint32_t width;

  struct Block {
    Position first;
    Position end;
    std::uint32_t scale_row;
  };

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t count_blocks() const {
    return matrix_count * ceil_div(matrix_rows, kSize) * ceil_div(width, kSize);
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Block get_block(std::uint32_t index) const {
    const std::uint32_t scale_row = index / ceil_div(width, kSize);
    const std::uint32_t column = index % ceil_div(width, kSize) * kSize;
    const std::uint32_t matrix = scale_row / ceil_div(matrix_rows, kSize);
    const std::uint32_t row = scale_row % ceil_div(matrix_rows, kSize) * kSize;
    const std::uint32_t end_row = row + kSize < matrix_rows ? row + kSize : matrix_rows;
    return {{matrix * matrix_rows + row, column},
            {matrix * matrix_rows + end_row, column + kSize < width ? column + kSize : width},
            scale_row};
  }
};

}  // namespace bitlane::producers
