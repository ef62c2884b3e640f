#pragma once

#include <cstdint>

#include "bitlane/gemm/problem.h"
#include "bitlane/producers/kernel_common.cuh"

namespace bitlane::gemm::thread {

/// The coordinates of a chunk of accumulators. `column` is relative to the start of `part`.
struct ChunkCoord {
  int group;
  int part;
  int row;
  int column;
};

/// Applies the epilogue to one chunk of accumulators and stores it. Only a 16-bit output can end in
/// half a chunk.
struct EpilogueOp : EpilogueParams {
  int columns;
  int first_row;
  const std::int32_t* row_sources;

  static EpilogueOp make(const Problem& problem) {
    return {problem.epilogue_params, problem.shape.n, problem.shape.first_row, problem.row_sources};
  }

  /// All lanes of a warp must call this, and those whose `predicate` is false store nothing.
  /// `read_accum(0)` returns the accumulators, and if `gated`, `read_accum(1)` returns those of the
  /// up projection.
  template <class ReadAccum>
  BITLANE_DEVICE void store(ChunkCoord coord, bool predicate, float global_scale,
                            ReadAccum read_accum) const {
    const int valid_count = predicate ? min(columns - coord.column, producers::kChunkSize) : 0;
    const bool is_full_chunk = valid_count == producers::kChunkSize;
    producers::Chunk chunk = apply_scale_and_bias(read_accum(0), coord, valid_count);
    if (clamp.is_enabled()) chunk.update([&](float gate) { return clamp.apply_to_gate(gate); });
    producers::with_activation(activation, [&](auto function) { chunk.update(function); });
    const auto row = static_cast<std::uint32_t>(coord.row);
    const std::uint32_t column = coord.part * columns + coord.column;
    if (gated) {
      coord.part = 1;
      producers::Chunk up_chunk = apply_scale_and_bias(read_accum(1), coord, valid_count);
      if (clamp.is_enabled()) up_chunk.update([&](float up) { return clamp.apply_to_up(up); });
      chunk.multiply(up_chunk);
    }
    if (valid_count > 0 && !is_full_chunk) {
      *reinterpret_cast<uint4*>(output.data.at<std::uint16_t>(row, column)) =
          pack_first_half(chunk);
    }
    producers::ChunkRegisters<1, producers::Position>{
        {{row, is_full_chunk ? column : 0}}, {is_full_chunk}, {chunk}}
        .store(output, global_scale);
  }

 private:
  using Fp16Vector = producers::PackedVector<formats::Float16>;
  using Bf16Vector = producers::PackedVector<formats::BFloat16>;

  /// Applies the row scale and the bias to `accum`, of which the first `valid_count` elements are
  /// valid. Rows that belong to no group (`coord.group < 0`) get no bias.
  [[nodiscard]] BITLANE_DEVICE producers::Chunk apply_scale_and_bias(producers::Chunk accum,
                                                                     ChunkCoord coord,
                                                                     int valid_count) const {
    if (valid_count <= 0) return accum;
    if (row_scales != nullptr) {
      const int row = row_sources != nullptr ? row_sources[coord.row] : coord.row - first_row;
      accum.multiply(row_scales[row]);
    }
    if (bias.data == nullptr || coord.group < 0) return accum;
    const auto* bias_pointer = reinterpret_cast<const uint4*>(
        bias.at<std::uint16_t>(coord.group, coord.part * columns + coord.column));
    const uint4 units[2] = {bias_pointer[0],
                            bias_pointer[valid_count == producers::kChunkSize ? 1 : 0]};
    accum.add(bias_encoding == producers::Encoding::kFloat16
                  ? formats::bit_cast<Fp16Vector>(units).widen()
                  : formats::bit_cast<Bf16Vector>(units).widen());
    return accum;
  }

  [[nodiscard]] BITLANE_DEVICE uint4 pack_first_half(const producers::Chunk& chunk) const {
    const auto get_low_16_bytes = [](const auto& packed) {
      return uint4{packed.pairs[0], packed.pairs[1], packed.pairs[2], packed.pairs[3]};
    };
    return output.encoding == producers::Encoding::kFloat16
               ? get_low_16_bytes(Fp16Vector::narrow(chunk))
               : get_low_16_bytes(Bf16Vector::narrow(chunk));
  }
};

}  // namespace bitlane::gemm::thread
