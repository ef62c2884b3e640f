// CPU implementations of the producer kernels, for development and tests. They favor simplicity
// over speed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "bitlane/producers/params.h"
#include "bitlane/producers/repacking.h"

namespace bitlane::producers {

template <class Sink>
void store_chunks(const Sink& sink, std::uint32_t row, const std::vector<Chunk>& chunks) {
  const auto count = static_cast<std::uint32_t>(chunks.size());
  for (std::uint32_t first = 0; first < count; first += Sink::kChunksPerScale) {
    if constexpr (Sink::kChunksPerScale == 1) {
      sink.store({row, first * kChunkSize}, chunks[first]);
    } else {
      const std::uint32_t end = std::min(first + Sink::kChunksPerScale, count);
      float amax = 0;
      for (std::uint32_t index = first; index < end; ++index) {
        amax = arch::max_or_nan(amax, chunks[index].amax());
      }
      for (std::uint32_t index = first; index < end; ++index) {
        sink.store({row, index * kChunkSize}, chunks[index], amax);
      }
    }
  }
}

inline void store_row(const Output& output, std::uint32_t row, std::vector<Chunk>& chunks) {
  output.prepare([&](auto visit) {
    for (std::uint32_t index = 0; index < chunks.size(); ++index) {
      visit(Position{row, index * kChunkSize}, chunks[index]);
    }
  });
  output.with_sink(output.global_scale.load(),
                   [&](const auto& sink) { store_chunks(sink, row, chunks); });
}

template <class Source>
void run_on_host(const ElementwiseParams<Source>& params) {
  std::vector<Chunk> chunks(params.width / kChunkSize);
  for (std::uint32_t row = 0; row < params.rows; ++row) {
    for (std::uint32_t index = 0; index < chunks.size(); ++index) {
      chunks[index] = params.source.transform(params.source.load({row, index * kChunkSize}));
    }
    store_row(params.output, row, chunks);
  }
  params.output.write_metadata_strided(0, 1);
}

template <class Source>
void run_on_host(const RowNormParams<Source>& params) {
  const Source& source = params.source;
  std::vector<Chunk> chunks(params.width / kChunkSize);
  for (std::uint32_t row = 0; row < params.rows; ++row) {
    const auto for_each_chunk = [&](auto visit) {
      for (std::uint32_t index = 0; index < chunks.size(); ++index) {
        visit(BatchPosition{{row, index * kChunkSize}, source.get_batch_item(row)}, chunks[index]);
      }
    };
    const auto fetch = [&](TermIndex term_index, BatchPosition coord) {
      return source.load_term(term_index, coord);
    };
    for_each_chunk([&](BatchPosition coord, Chunk& chunk) {
      chunk = source.transform(source.load(coord), coord, fetch);
      if (source.should_copy_gate()) source.copy_gate(coord);
      source.store_residual(coord, chunk);
    });
    params.normalize_row(chunks, [&](auto reduce_chunk) {
      double sum = 0;
      for (const Chunk& chunk : chunks) sum += reduce_chunk(chunk);
      return static_cast<float>(sum);
    });
    source.modulate(for_each_chunk, fetch);
    store_row(params.output, row, chunks);
  }
  params.output.write_metadata_strided(0, 1);
}

template <class Element, bool ToPlanes>
void run_on_host(const ChannelNormParams<Element, ToPlanes>& params) {
  std::vector<ChannelAffine> affine(round_up(params.operands.channels, kChunkSize));
  for (std::uint32_t channel = 0; channel < affine.size(); ++channel) {
    affine[channel] = params.operands.template load_affine<Element>(channel);
  }
  for (std::uint32_t position = 0; position < params.rows; ++position) {
    std::vector<ChannelPatch<Element, 1>> patches;
    float sum = 0;
    for (std::uint32_t channel = 0; channel < params.operands.channels; channel += kChunkSize) {
      patches.emplace_back(params.operands, &affine[channel], Position{position, channel}).load();
      sum += patches.back().sum_of_squares(0);
    }
    float factors[] = {params.norm.compute_inverse_rms(sum)};
    for (auto& patch : patches) params.store(patch, factors, params.output.global_scale.load());
  }
  params.output.write_metadata_strided(0, 1);
}

template <class Source, class Sink>
void run_on_host(const BlockParams<Source, Sink>& params) {
  for (std::uint32_t index = 0; index < params.count_blocks(); ++index) {
    const auto block = params.get_block(index);
    const auto for_each_chunk = [&](auto visit) {
      for (Position coord = block.first; coord.row < block.end.row; ++coord.row) {
        for (coord.column = block.first.column; coord.column < block.end.column;
             coord.column += kChunkSize) {
          visit(coord, params.source.transform(params.source.load(coord)));
        }
      }
    };
    float amax = 0;
    for_each_chunk(
        [&](Position, const Chunk& chunk) { amax = arch::max_or_nan(amax, chunk.amax()); });
    const float scale = Sink::Format::compute_scale(amax);
    for_each_chunk(
        [&](Position coord, const Chunk& chunk) { params.sink.store_codes(coord, chunk, scale); });
    params.sink.store_scale(block.scale_row, block.first.column / params.kSize, scale);
  }
}

inline void run_on_host(const RepackParams& params) {
  for (std::uint32_t weight_tile = 0; weight_tile < params.count_weight_tiles(); ++weight_tile) {
    for (std::uint32_t unit = 0; unit < RepackParams::kWeightTileUnits; ++unit)
      params.repack_unit(weight_tile, unit);
  }
}

}  // namespace bitlane::producers
