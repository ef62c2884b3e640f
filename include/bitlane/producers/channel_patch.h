// The per-thread tile of the channel norm. The input has one plane per channel, so a thread loads a
// few adjacent positions from each of 16 planes, which gives one chunk per position.
#pragma once

#include <cstdint>

#include "bitlane/producers/activations.h"
#include "bitlane/producers/output.h"

namespace bitlane::producers {

/// A `(B, C, positions)` tensor. `data` is null if the tensor is absent.
struct Planes {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t channel_stride = 0;
};

struct alignas(8) ChannelAffine {
  float weight;
  float bias;
};

struct ChannelOperands {
  Planes x;
  Planes out;  ///< Null for a quantized output, which has one row per position.
  Planes previous_cache;
  Planes next_cache;
  const void* weight;
  const void* bias;  ///< May be null.
  std::uint32_t channels;
  std::uint32_t positions_per_batch_item;
  std::uint32_t positions_per_frame;
  bool silu;

  template <class Element>
  [[nodiscard]] BITLANE_HOST_DEVICE ChannelAffine load_affine(std::uint32_t channel) const {
    const auto read = [&](const void* vector) {
      if (vector == nullptr || channel >= channels) return 0.0F;
      return formats::widen(static_cast<const Element*>(vector)[channel]);
    };
    return {read(weight), read(bias)};
  }
};

/// `Positions` is 1, 2 or 4. It must divide `positions_per_batch_item`, and also
/// `positions_per_frame` if a cache is updated.
template <class Element, int Positions>
class ChannelPatch {
 public:
  /// `coord.row` is the first position, indexed over the whole batch, and `coord.column` is the
  /// first channel. `affine` points to the weights and biases of the 16 channels, which need not be
  /// initialized until the patch is stored.
  BITLANE_HOST_DEVICE ChannelPatch(const ChannelOperands& operands, const ChannelAffine* affine,
                                   Position coord)
      : operands_(operands),
        affine_(affine),
        coord_(coord),
        batch_index_(coord.row / operands.positions_per_batch_item),
        position_(coord.row - batch_index_ * operands.positions_per_batch_item),
        remaining_channels_(static_cast<int>(operands.channels - coord.column)) {}

  BITLANE_HOST_DEVICE void load() {
    const Element* plane = get_address(operands_.x, position_);
    BITLANE_UNROLL
    for (int channel = 0; channel < kChunkSize; ++channel, plane += operands_.x.channel_stride) {
      channel_vectors_[channel] = channel < remaining_channels_
                                      ? *reinterpret_cast<const PackedPositions*>(plane)
                                      : PackedPositions{};
    }
  }

  [[nodiscard]] BITLANE_HOST_DEVICE float sum_of_squares(int position) const {
    return get_chunk(position).sum_of_squares();
  }

  /// Normalizes the patch, stores it in channels-first layout, and updates the cache if there is
  /// one. `factors` holds the inverse RMS of each position.
  BITLANE_HOST_DEVICE void store_planes(const float (&factors)[Positions]) {
    with_optional_silu([&](auto function) {
      BITLANE_UNROLL
      for (int channel = 0; channel < kChunkSize; ++channel) {
        BITLANE_UNROLL
        for (int first = 0; first < Positions; first += 2) {
          const int second = Positions == 1 ? 0 : first + 1;
          channel_vectors_[channel].words[first / 2] = static_cast<Word>(
              Element::pack(function(get_normalized_value(channel, first, factors)),
                            function(get_normalized_value(channel, second, factors))));
        }
      }
    });
    store_channel_vectors(operands_.out, position_);
    if (operands_.next_cache.data != nullptr) update_cache();
  }

  /// Normalizes and quantizes the patch, and stores one row per position. Each iteration processes
  /// two positions and then shifts the next two into their registers, because the unrolled loop
  /// would overflow the instruction cache.
  BITLANE_HOST_DEVICE void store_rows(float (&factors)[Positions], const Output& output,
                                      float loaded_scale) {
    BITLANE_NO_UNROLL
    for (int first = 0; first < Positions; first += 2) {
      BITLANE_UNROLL
      for (int position = 0; position < (Positions == 1 ? 1 : 2); ++position) {
        Chunk chunk;
        BITLANE_UNROLL
        for (int channel = 0; channel < kChunkSize; ++channel) {
          chunk[channel] = get_normalized_value(channel, position, factors);
        }
        with_optional_silu([&](auto function) { chunk.update(function); });
        const Position coord{coord_.row + first + position, coord_.column};
        output.prepare([&](auto visit) { visit(coord, chunk); });
        output.with_sink(loaded_scale, [&]<class Sink>(const Sink& sink) {
          if constexpr (Sink::kChunksPerScale == 1 && !kIsUnquantized<Sink>)
            sink.store(coord, chunk);
        });
      }
      if constexpr (Positions == 4) {
        factors[0] = factors[2];
        factors[1] = factors[3];
        BITLANE_UNROLL
        for (PackedPositions& channel_vector : channel_vectors_)
          channel_vector.words[0] = channel_vector.words[1];
      }
    }
  }

 private:
  using Word = std::conditional_t<Positions == 1, std::uint16_t, typename Element::Pair>;
  struct alignas(Positions * sizeof(Element)) PackedPositions {
    Word words[(Positions + 1) / 2];
  };

  template <class Callback>
  BITLANE_HOST_DEVICE void with_optional_silu(Callback callback) const {
    operands_.silu ? callback(Swish{}) : callback(Identity{});
  }

  [[nodiscard]] BITLANE_HOST_DEVICE float get_value(int channel, int position) const {
    const formats::FloatPair pair = Element::unpack(channel_vectors_[channel].words[position / 2]);
    return position % 2 == 0 ? pair.first : pair.second;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Chunk get_chunk(int position) const {
    Chunk chunk;
    BITLANE_UNROLL
    for (int channel = 0; channel < kChunkSize; ++channel)
      chunk[channel] = get_value(channel, position);
    return chunk;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE float get_normalized_value(
      int channel, int position, const float (&factors)[Positions]) const {
    const ChannelAffine affine = affine_[channel];
    return fmaf(get_value(channel, position) * factors[position], affine.weight, affine.bias);
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Element* get_address(const Planes& planes,
                                                         std::uint32_t position) const {
    return static_cast<Element*>(planes.data) +
           (batch_index_ * planes.batch_stride + coord_.column * planes.channel_stride + position);
  }

  BITLANE_HOST_DEVICE void store_channel_vectors(const Planes& planes,
                                                 std::uint32_t position) const {
    Element* plane = get_address(planes, position);
    BITLANE_UNROLL
    for (int channel = 0; channel < kChunkSize; ++channel, plane += planes.channel_stride) {
      if (channel < remaining_channels_)
        *reinterpret_cast<PackedPositions*>(plane) = channel_vectors_[channel];
    }
  }

  /// Writes the last two frames to `next_cache`. With a single input frame, only this thread
  /// accesses its positions in both caches, so `previous_cache` and `next_cache` may alias.
  BITLANE_HOST_DEVICE void update_cache() const {
    const std::uint32_t frame_size = operands_.positions_per_frame;
    const std::uint32_t remaining_positions = operands_.positions_per_batch_item - position_;
    if (remaining_positions > 2 * frame_size) return;
    const Planes& previous = operands_.previous_cache;
    if (operands_.positions_per_batch_item != frame_size)
      return store_channel_vectors(operands_.next_cache, 2 * frame_size - remaining_positions);

    // Copy 8 channels at a time to reduce register pressure.
    constexpr int kHalf = kChunkSize / 2;
    const Element* source = get_address(previous, frame_size + position_);
    Element* destination = get_address(operands_.next_cache, position_);
    BITLANE_UNROLL
    for (int first = 0; first < kChunkSize; first += kHalf) {
      PackedPositions previous_frame[kHalf] = {};
      BITLANE_UNROLL
      for (int index = 0; index < kHalf; ++index, source += previous.channel_stride) {
        if (previous.data != nullptr && first + index < remaining_channels_)
          previous_frame[index] = *reinterpret_cast<const PackedPositions*>(source);
      }
      BITLANE_UNROLL
      for (int index = 0; index < kHalf;
           ++index, destination += operands_.next_cache.channel_stride) {
        if (first + index >= remaining_channels_) continue;
        *reinterpret_cast<PackedPositions*>(destination) = previous_frame[index];
        *reinterpret_cast<PackedPositions*>(destination + frame_size) =
            channel_vectors_[first + index];
      }
    }
  }

  const ChannelOperands& operands_;
  const ChannelAffine* affine_;
  Position coord_;
  std::uint32_t batch_index_;
  std::uint32_t position_;  ///< The first position, relative to the batch item.
  int remaining_channels_;  ///< The channel count from `coord_.column` to the end.
  PackedPositions channel_vectors_[kChunkSize];
};

}  // namespace bitlane::producers
