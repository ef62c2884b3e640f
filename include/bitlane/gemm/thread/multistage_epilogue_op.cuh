#pragma once

#include <cstdint>

#include "bitlane/gemm/multistage.h"
#include "bitlane/producers/kernel_common.cuh"

namespace bitlane::gemm::thread {

/// Applies the epilogue that `MultistageEpilogueParams` describes to a vector of accumulators. It
/// stores `Element` values, or with `Quantizes` any output format.
template <class Element, bool Quantizes>
struct MultistageEpilogueOp : MultistageEpilogueParams {
  static constexpr int kSize = Quantizes ? producers::kChunkSize : 8;
  using AccumVector = producers::FloatVector<kSize>;
  using PackedVector = producers::PackedVector<Element, kSize>;

  struct Loaded {
    PackedVector addend;
    PackedVector bias;
    float global_scale;
  };

  [[nodiscard]] BITLANE_DEVICE bool contains(producers::Position position) const {
    return position.row < static_cast<std::uint32_t>(rows) &&
           position.column < static_cast<std::uint32_t>(columns);
  }

  /// Returns whether `store_scaled` is equivalent to `store`.
  [[nodiscard]] BITLANE_DEVICE bool is_scale_only() const {
    return !Quantizes && addend.data == nullptr && bias.data == nullptr &&
           activation == Activation::kNone;
  }

  BITLANE_DEVICE void store_scaled(producers::Position position, AccumVector accum) const {
    accum.multiply(alpha);
    PackedVector::narrow(accum).store(output.data, position);
  }

  /// Loads the epilogue inputs for `position`. It writes no memory, so several calls can be in
  /// flight.
  [[nodiscard]] BITLANE_DEVICE Loaded load(producers::Position position) const {
    Loaded loaded{};
    if constexpr (Quantizes) loaded.global_scale = output.global_scale.load();
    if (!contains(position)) return loaded;
    if (addend.data != nullptr) loaded.addend = PackedVector::load(addend, position);
    if (bias.data != nullptr) loaded.bias = PackedVector::load(bias, {0, position.column});
    return loaded;
  }

  /// All lanes of a warp must call this. The vectors that share a block-FP8 scale must be in
  /// adjacent lanes.
  BITLANE_DEVICE void store(producers::Position position, AccumVector accum,
                            const Loaded& loaded) const {
    accum.multiply(alpha);
    if (addend.data != nullptr) {
      accum.update([&](float sum, float addend_value) { return sum + beta * addend_value; },
                   loaded.addend.widen());
    }
    if (bias.data != nullptr) accum.add(loaded.bias.widen());
    producers::with_activation(activation, [&](auto function) { accum.update(function); });
    const bool in_bounds = contains(position);
    if constexpr (Quantizes) {
      producers::ChunkRegisters<1, producers::Position>{
          {in_bounds ? position : producers::Position{}}, {in_bounds}, {accum}}
          .store(output, loaded.global_scale);
    } else if (in_bounds) {
      PackedVector::narrow(accum).store(output.data, position);
    }
  }

  /// All threads of the grid must call this, and `gridDim.z` must be 1.
  BITLANE_DEVICE void write_scale_metadata() const {
    if constexpr (Quantizes) {
      const std::uint32_t block = blockIdx.y * gridDim.x + blockIdx.x;
      output.write_metadata_strided(block * blockDim.x + threadIdx.x,
                                    gridDim.x * gridDim.y * blockDim.x);
    }
  }
};

}  // namespace bitlane::gemm::thread
