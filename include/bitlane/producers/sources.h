#pragma once

#include <cstdint>
#include <type_traits>

#include "bitlane/formats/fp4.h"
#include "bitlane/formats/fp4_scales.h"
#include "bitlane/formats/fp8_block.h"
#include "bitlane/producers/activations.h"
#include "bitlane/producers/chunk.h"

namespace bitlane::producers {

template <class Element>
struct UnquantizedSource {
  Rows rows;

  using Loaded = PackedVector<Element>;
  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const {
    return Loaded::load(rows, coord);
  }
  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded) const {
    return loaded.widen();
  }
};

template <class Source>
struct ActivatedSource {
  Source source;
  Activation activation;

  using Loaded = typename Source::Loaded;
  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const { return source.load(coord); }
  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded) const {
    Chunk chunk = source.transform(loaded);
    with_activation(activation, [&](auto function) { chunk.update(function); });
    return chunk;
  }
};

/// Computes activation(gate) * up.
template <class Source>
struct GatedSource {
  ActivatedSource<Source> gate;
  Source up;
  std::uint32_t up_column;  ///< The column offset of `up` in its rows.

  struct Loaded {
    typename Source::Loaded gate;
    typename Source::Loaded up;
  };

  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const {
    return {gate.load(coord), up.load({coord.row, coord.column + up_column})};
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded) const {
    Chunk chunk = gate.transform(loaded.gate);
    chunk.multiply(up.transform(loaded.up));
    return chunk;
  }
};

/// Dequantizes blockwise FP8 activations or weights. With scale strides of 0, it dequantizes static
/// (per-tensor) FP8.
struct Fp8Source {
  Rows codes;
  Rows scales;
  std::uint32_t scale_column_stride;
  formats::ScaleGrid grid;

  struct Loaded {
    PackedVector<formats::E4M3> codes;
    float scale;
  };

  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const {
    const std::uint32_t block = coord.column / formats::Fp8Block::kSize;
    return {PackedVector<formats::E4M3>::load(codes, coord),
            *scales.at<float>(grid.get_scale_row(coord.row), block * scale_column_stride)};
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded) const {
    Chunk chunk = loaded.codes.widen();
    chunk.multiply(loaded.scale);
    return chunk;
  }
};

/// Dequantizes NVFP4 or E0M3 and, if `rotated` is set, inverts the rotation.
struct Fp4Source {
  Rows codes;
  formats::Fp4Scales scales;
  const float* global_scale;  ///< May be null.
  formats::Fp4Table table;
  bool rotated;

  struct Loaded {
    formats::Fp4Block block;
    float global_scale;
  };

  [[nodiscard]] BITLANE_HOST_DEVICE Loaded load(Position coord) const {
    return {{*reinterpret_cast<const formats::Fp4Codes*>(
                 codes.at<std::uint8_t>(coord.row, coord.column / 2)),
             *scales.at(coord.row, coord.column / kChunkSize)},
            global_scale != nullptr ? *global_scale : 1.0F};
  }

  /// Returns code * block scale, which both fp16 and bf16 represent exactly.
  template <class Element>
  [[nodiscard]] BITLANE_HOST_DEVICE PackedVector<Element> decode_block(
      const formats::Fp4Block& block) const {
    PackedVector<formats::Float16> halves;
    formats::decode(block, table, halves.pairs);
    if constexpr (std::is_same_v<Element, formats::Float16>) {
      return halves;
    } else {
      return PackedVector<Element>::narrow(halves.widen());
    }
  }

  [[nodiscard]] BITLANE_HOST_DEVICE Chunk transform(const Loaded& loaded) const {
    Chunk chunk = decode_block<formats::Float16>(loaded.block).widen();
    if (rotated) formats::rotate(chunk.values);
    if (global_scale != nullptr) chunk.multiply(loaded.global_scale);
    return chunk;
  }
};

}  // namespace bitlane::producers
