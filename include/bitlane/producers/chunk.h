// Producers operate on chunks. A chunk is 16 consecutive elements of a row, which one thread holds
// in fp32 registers.
//
//   source.load(coord)         only reads the chunk's bytes, so that several loads can overlap
//   source.transform(loaded)   converts the loaded bytes to fp32 values
//   sink.store(coord, values)  encodes the values and writes them
//
// The CPU and the GPU share the sources and sinks. Only the kernels that call them differ.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "bitlane/arch/math.h"
#include "bitlane/core/rows.h"
#include "bitlane/formats/elements.h"

namespace bitlane::producers {

inline constexpr int kChunkSize = 16;

/// The coordinates of a chunk's first element.
struct Position {
  std::uint32_t row;
  std::uint32_t column;
};

/// `Size` consecutive elements of a row, in fp32.
template <int Size>
struct FloatVector {
  float values[Size];

  BITLANE_HOST_DEVICE float& operator[](int index) { return values[index]; }
  BITLANE_HOST_DEVICE float operator[](int index) const { return values[index]; }

  /// Replaces each value with `function(value, others[index]...)`.
  template <class Function, class... Others>
  BITLANE_HOST_DEVICE void update(Function function, const Others&... others) {
    BITLANE_UNROLL
    for (int index = 0; index < Size; ++index) {
      values[index] = function(values[index], others[index]...);
    }
  }

  BITLANE_HOST_DEVICE void add(const FloatVector& addends) {
    update([](float value, float addend) { return value + addend; }, addends);
  }
  BITLANE_HOST_DEVICE void multiply(const FloatVector& factors) {
    update([](float value, float factor) { return value * factor; }, factors);
  }
  BITLANE_HOST_DEVICE void multiply(float factor) {
    update([factor](float value) { return value * factor; });
  }

  /// Folds the values with `step`, starting from 0. It uses two interleaved dependency chains for
  /// instruction-level parallelism, and combines them with `join`.
  template <class Step, class Join>
  [[nodiscard]] BITLANE_HOST_DEVICE float fold(Step step, Join join) const {
    float chains[2] = {};
    BITLANE_UNROLL
    for (int index = 0; index < Size; ++index) {
      chains[index % 2] = step(chains[index % 2], values[index]);
    }
    return join(chains[0], chains[1]);
  }

  [[nodiscard]] BITLANE_HOST_DEVICE float sum() const { return fold(std::plus(), std::plus()); }
  [[nodiscard]] BITLANE_HOST_DEVICE float sum_of_squares() const {
    return fold([](float sum, float value) { return fmaf(value, value, sum); }, std::plus());
  }

  /// Returns the maximum absolute value, or NaN if any value is NaN.
  [[nodiscard]] BITLANE_HOST_DEVICE float amax() const {
    float max_magnitude = fabsf(values[0]);
    BITLANE_UNROLL
    for (int index = 1; index < Size; ++index) {
      max_magnitude = arch::max_or_nan(max_magnitude, fabsf(values[index]));
    }
    return max_magnitude;
  }
};

using Chunk = FloatVector<kChunkSize>;

/// `Size` consecutive elements in their storage format. The address in memory must be 16-byte
/// aligned.
template <class Element, int Size = kChunkSize>
struct alignas(16) PackedVector {
  typename Element::Pair pairs[Size / 2];

  BITLANE_HOST_DEVICE static PackedVector load(const Rows& rows, Position coord) {
    PackedVector packed;
    copy(&packed, rows.at<Element>(coord.row, coord.column));
    return packed;
  }

  BITLANE_HOST_DEVICE void store(const Rows& rows, Position coord) const {
    copy(rows.at<Element>(coord.row, coord.column), this);
  }

  BITLANE_HOST_DEVICE static PackedVector narrow(const FloatVector<Size>& chunk) {
    PackedVector packed;
    BITLANE_UNROLL
    for (int index = 0; index < Size; index += 2) {
      packed.pairs[index / 2] = Element::pack(chunk[index], chunk[index + 1]);
    }
    return packed;
  }

  [[nodiscard]] BITLANE_HOST_DEVICE FloatVector<Size> widen() const {
    FloatVector<Size> chunk;
    BITLANE_UNROLL
    for (int index = 0; index < Size; index += 2) {
      const formats::FloatPair pair = Element::unpack(pairs[index / 2]);
      chunk[index] = pair.first;
      chunk[index + 1] = pair.second;
    }
    return chunk;
  }

 private:
  BITLANE_HOST_DEVICE static void copy(void* destination, const void* source) {
#ifdef __CUDA_ARCH__
    BITLANE_UNROLL
    for (unsigned vector_index = 0; vector_index < sizeof(PackedVector) / sizeof(uint4);
         ++vector_index) {
      static_cast<uint4*>(destination)[vector_index] =
          static_cast<const uint4*>(source)[vector_index];
    }
#else
    std::memcpy(destination, source, sizeof(PackedVector));
#endif
  }
};

}  // namespace bitlane::producers
