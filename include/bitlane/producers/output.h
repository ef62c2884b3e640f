#pragma once

#include <cstdint>

#include "bitlane/producers/sinks.h"

namespace bitlane::producers {

/// Selects the sink of an `Output`.
// NOLINTNEXTLINE(performance-enum-size): kernels read whole words of their parameters fastest.
enum class Encoding {
  kE2M1,
  kE0M3,
  kFp8Block,
  kFp8,
  kBFloat16,
  kFloat16,
  kFloat32,
  kAmax,
};

/// An optional per-column multiplier. `row` holds elements of the type that `encoding` names, and
/// its data pointer is null if there is no channel scale.
struct ChannelScale {
  Rows row;
  Encoding encoding;

  BITLANE_HOST_DEVICE void operator()(Position coord, Chunk& chunk) const {
    const auto multiply = [&]<class Element>(Element) {
      chunk.multiply(PackedVector<Element>::load(row, {0, coord.column}).widen());
    };
    if (encoding == Encoding::kFloat16) return multiply(formats::Float16{});
    if (encoding == Encoding::kBFloat16) return multiply(formats::BFloat16{});
    multiply(formats::Float32{});
  }
};

struct GlobalScaleAccess {
  static constexpr float kMaxScale = 0x1p117F;
  const float* source;  ///< If null, `constant` is used.
  float* copy;          ///< Receives the effective scale. May be null.
  float constant;
  float min_scale;   ///< Clamping to [min_scale, kMaxScale] keeps reciprocals normal.
  float format_max;  ///< See `AmaxSink::format_max`.
  bool dynamic;      ///< If set, `source` equals `copy`, and a scale of 0 (all-zero input) means 1.

  [[nodiscard]] BITLANE_HOST_DEVICE float load() const {
    return source != nullptr ? *source : constant;
  }
  [[nodiscard]] BITLANE_HOST_DEVICE float get_effective_scale(float loaded) const {
    return dynamic && loaded == 0
               ? 1.0F
               : arch::clamp_or_nan(arch::max_or_nan(loaded, min_scale), kMaxScale);
  }
};

/// A sink that is selected at run time. One uniform branch is cheaper than instantiating every
/// kernel for each output format.
struct Output {
  Encoding encoding;
  bool rotated;
  bool is_native;  ///< Allows the hardware FP4 conversion. See `Fp4Quantizer`.
  Rows data;
  formats::Fp4Scales scales;  ///< Blockwise FP8 uses only `scales.rows`.
  formats::Fp4ScalePadding padding;
  ChannelScale channel_scale;
  GlobalScaleAccess global_scale;

  /// Applies the channel scale and the rotation, which precede every sink. `for_each_chunk(visit)`
  /// must call `visit(coord, chunk)` for each chunk.
  template <class ForEachChunk>
  BITLANE_HOST_DEVICE void prepare(ForEachChunk for_each_chunk) const {
    if (channel_scale.row.data != nullptr) for_each_chunk(channel_scale);
    if (rotated) for_each_chunk([](Position, Chunk& chunk) { formats::rotate(chunk.values); });
  }

  /// Calls `callback(sink)` with the sink for `encoding`. `loaded_scale` is the result of
  /// `global_scale.load()`, which kernels issue early to hide its latency.
  template <class Callback>
  BITLANE_HOST_DEVICE void with_sink(float loaded_scale, Callback callback) const {
    using formats::E0M3, formats::E2M1, formats::Fp4Quantizer;
    const float scale = global_scale.get_effective_scale(loaded_scale);
    if (encoding == Encoding::kE2M1)
      return callback(Fp4Sink<E2M1>{data, scales, Fp4Quantizer<E2M1>(scale, is_native)});
    if (encoding == Encoding::kE0M3)
      return callback(Fp4Sink<E0M3>{data, scales, Fp4Quantizer<E0M3>(scale)});
    if (encoding == Encoding::kFp8Block) return callback(Fp8BlockSink{data, scales.rows});
    if (encoding == Encoding::kFp8) return callback(Fp8Sink{data, scale});
    if (encoding == Encoding::kBFloat16) return callback(UnquantizedSink<formats::BFloat16>{data});
    if (encoding == Encoding::kFloat16) return callback(UnquantizedSink<formats::Float16>{data});
    if (encoding == Encoding::kFloat32) return callback(UnquantizedSink<formats::Float32>{data});
    callback(AmaxSink{global_scale.copy, global_scale.format_max, global_scale.min_scale});
  }

  /// Returns the number of metadata writes. These are the writes that belong to no chunk: the scale
  /// padding and the global scale.
  [[nodiscard]] BITLANE_HOST_DEVICE std::uint32_t get_metadata_write_count() const {
    if (encoding == Encoding::kAmax) return 0;
    return padding.count_work_items() + (global_scale.copy != nullptr ? 1 : 0);
  }

  BITLANE_HOST_DEVICE void write_metadata_item(std::uint32_t metadata_index) const {
    if (metadata_index < padding.count_work_items()) return padding.zero(scales, metadata_index);
    *global_scale.copy = global_scale.get_effective_scale(global_scale.load());
  }

  /// Performs every `thread_count`-th metadata write, starting at `thread_index`.
  BITLANE_HOST_DEVICE void write_metadata_strided(std::uint32_t thread_index,
                                                  std::uint32_t thread_count) const {
    for (std::uint32_t metadata_index = thread_index; metadata_index < get_metadata_write_count();
         metadata_index += thread_count)
      write_metadata_item(metadata_index);
  }
};

}  // namespace bitlane::producers
