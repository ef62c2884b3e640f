// The source for RMSNorm and LayerNorm. A row kernel calls `load`, `transform` and
// `store_residual`, normalizes the row, and then calls `modulate`. The kernel passes a functor
// `fetch(term_index, coord)` that returns the result of `load_term`, and thereby controls how early
// the optional terms are loaded.
#pragma once

#include <cstdint>

#include "bitlane/producers/chunk.h"

namespace bitlane::producers {

// NOLINTNEXTLINE(performance-enum-size): these are array indices.
enum TermIndex { kResidualGate, kWeight, kBias, kScale, kShift, kGate, kTermCount };

/// An optional operand of the norm. It has one row per row of x, one row per batch item, or a
/// single row that is broadcast with a stride of 0.
struct Term {
  Rows rows;
  bool is_per_batch_item = false;
};

/// A chunk's position and the batch index of its row.
struct BatchPosition : Position {
  std::uint32_t batch_index;
};

struct NormOperands {
  Rows x;
  Rows residual;
  Term terms[kTermCount];
  Rows gate_out;
  std::uint32_t rows_per_batch_item;  ///< 0 if no term is per batch item.
  bool one_plus_weight;
  bool writes_side_outputs;  ///< Enables residual and gate stores. False in the amax pass.
};

template <class Element, bool HasResidual>
struct NormSource : NormOperands {
  static constexpr bool kHasResidual = HasResidual;
  using PackedChunk = PackedVector<Element>;

  struct Loaded {
    PackedChunk x;
    PackedChunk residual;
  };

  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t get_batch_item(std::uint32_t row) const {
    return rows_per_batch_item == 0 ? 0 : row / rows_per_batch_item;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const {
    return {PackedChunk::load(x, coord),
            HasResidual ? PackedChunk::load(residual, coord) : PackedChunk{}};
  }

  [[nodiscard]] BITLANE_HOST_DEVICE bool has_term(TermIndex term_index) const {
    return (HasResidual || term_index != kResidualGate) && terms[term_index].rows.data != nullptr;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE PackedChunk load_term(TermIndex term_index,
                                                          BatchPosition coord) const {
    const std::uint32_t row = terms[term_index].is_per_batch_item ? coord.batch_index : coord.row;
    return PackedChunk::load(
        terms[term_index].rows,
        {term_index == kWeight || term_index == kBias ? 0 : row, coord.column});
  }

  template <class Fetch>
  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded, BatchPosition coord,
                                                    Fetch fetch) const {
    Chunk chunk = loaded.x.widen();
    if (has_term(kResidualGate)) chunk.multiply(fetch(kResidualGate, coord).widen());
    if constexpr (HasResidual) chunk.add(loaded.residual.widen());
    return chunk;
  }

  BITLANE_HOST_DEVICE void store_residual(Position coord, const Chunk& sum) const {
    if (HasResidual && writes_side_outputs) PackedChunk::narrow(sum).store(residual, coord);
  }

  [[nodiscard]] BITLANE_HOST_DEVICE bool should_copy_gate() const {
    return has_term(kGate) && writes_side_outputs;
  }
  BITLANE_HOST_DEVICE void copy_gate(BatchPosition coord) const {
    load_term(kGate, coord).store(gate_out, coord);
  }

  /// Applies the weight, bias, scale and shift that are present. `for_each_chunk(visit)` must call
  /// `visit(coord, chunk)` for each chunk.
  template <class ForEachChunk, class Fetch>
  BITLANE_HOST_DEVICE void modulate(ForEachChunk for_each_chunk, Fetch fetch) const {
    const auto update = [&](auto function, auto... term_indices) {
      for_each_chunk([&](BatchPosition coord, Chunk& chunk) {
        chunk.update(function, fetch(term_indices, coord).widen()...);
      });
    };
    const auto times_one_plus = [](float value, float factor) {
      return fmaf(value, factor, value);
    };
    if (has_term(kWeight) && has_term(kBias) && !one_plus_weight) {
      update([](float value, float weight, float bias) { return fmaf(value, weight, bias); },
             kWeight, kBias);
    } else {
      if (has_term(kWeight))
        one_plus_weight ? update(times_one_plus, kWeight) : update(std::multiplies(), kWeight);
      if (has_term(kBias)) update(std::plus(), kBias);
    }
    if (has_term(kScale)) update(times_one_plus, kScale);
    if (has_term(kShift)) update(std::plus(), kShift);
  }
};

}  // namespace bitlane::producers
