// Sinks encode and store chunks. If a scale covers several chunks (`kChunksPerScale` > 1), `store`
// also takes the amax over those chunks.
#pragma once

#include <cstdint>

#include "bitlane/formats/fp4.h"
#include "bitlane/formats/fp4_scales.h"
#include "bitlane/formats/fp8_block.h"
#include "bitlane/producers/chunk.h"

namespace bitlane::producers {

template <class Element>
struct UnquantizedSink {
  static constexpr int kChunksPerScale = 1;
  Rows rows;

  BITLANE_HOST_DEVICE void store(Position coord, const Chunk& chunk) const {
    PackedVector<Element>::narrow(chunk).store(rows, coord);
  }
};

template <class Sink>
inline constexpr bool kIsUnquantized = false;
template <class Element>
inline constexpr bool kIsUnquantized<UnquantizedSink<Element>> = true;

struct Fp8BlockSink {
  using Format = formats::Fp8Block;
  static constexpr int kChunksPerScale = Format::kSize / kChunkSize;
  Rows codes;
  Rows scales;

  /// Quantizes `chunk` as part of a 1x128 block with the given `amax`. The block's first chunk also
  /// stores the scale.
  BITLANE_HOST_DEVICE void store(Position coord, const Chunk& chunk, float amax) const {
    const float scale = Format::compute_scale(amax);
    store_codes(coord, chunk, scale);
    if (coord.column % Format::kSize == 0)
      store_scale(coord.row, coord.column / Format::kSize, scale);
  }

  BITLANE_HOST_DEVICE static PackedVector<formats::E4M3> encode(Chunk chunk, float scale) {
    const arch::Divisor divisor(scale);
    chunk.update([&](float value) { return divisor.divide(value); });
    return PackedVector<formats::E4M3>::narrow(chunk);
  }

  BITLANE_HOST_DEVICE void store_codes(Position coord, const Chunk& chunk, float scale) const {
    encode(chunk, scale).store(codes, coord);
  }

  BITLANE_HOST_DEVICE void store_scale(std::uint32_t row, std::uint32_t block, float scale) const {
    *scales.at<float>(row, block) = scale;
  }
};

struct Fp8Sink {
  static constexpr int kChunksPerScale = 1;
  Rows codes;
  float scale;

  BITLANE_HOST_DEVICE void store(Position coord, Chunk chunk) const {
    // Clamp first, because `arch::Divisor` does not support a quotient that overflows.
    const float limit = formats::E4M3::kMax * scale;
    chunk.update([&](float value) { return arch::clamp_or_nan(value, limit); });
    Fp8BlockSink{codes, {}}.store_codes(coord, chunk, scale);
  }
};

template <class ElementFormat>
struct Fp4Sink {
  static constexpr int kChunksPerScale = 1;
  Rows codes;
  formats::Fp4Scales scales;
  formats::Fp4Quantizer<ElementFormat> quantize;

  BITLANE_HOST_DEVICE void store(Position coord, Chunk chunk) const {
    const formats::Fp4Block block = quantize(chunk.values, chunk.amax());
    *reinterpret_cast<formats::Fp4Codes*>(codes.at<std::uint8_t>(coord.row, coord.column / 2)) =
        block.codes;
    *scales.at(coord.row, coord.column / kChunkSize) = block.scale;
  }
};

/// The sink of the first pass for a dynamic global scale. It atomically raises `*scale` from 0
/// until every finite value is in the format's range.
struct AmaxSink {
  static constexpr int kChunksPerScale = 1;
  float* scale;
  float format_max;  ///< The format's maximum magnitude at a global scale of 1.
  float min_scale;   ///< The lower bound of a nonzero `*scale`.

  BITLANE_HOST_DEVICE void store(Position /*coord*/, Chunk chunk) const {
    chunk.update([](float value) { return fabsf(value) < INFINITY ? value : 0.0F; });
    const float amax = chunk.amax();
    if (amax > 0) arch::atomic_max(scale, fmaxf(amax / format_max, min_scale));
  }
};

}  // namespace bitlane::producers
