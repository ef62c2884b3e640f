// A store writes a warp's accumulators, in the rows that the tile's row mask selects:
//
//   void store(tile, first_column, fragment)   `first_column` is relative to the tile origin.
//   void finish()                              Called after the last tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "bitlane/formats/elements.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// An output element that is fp16 or bf16, as selected at run time by `TileOutput::is_bfloat16`.
struct Runtime16Bit {
  std::uint16_t bits;
};

/// Addresses a tile's elements in the output matrix. `row` and `column` are relative to the tile
/// origin.
template <class Element>
struct TileOutput {
  Rows out;
  int columns;
  bool is_bfloat16;

  static TileOutput make(const Problem& problem) {
    return {problem.epilogue_params.output.data, problem.shape.n,
            problem.epilogue_params.output.encoding == producers::Encoding::kBFloat16};
  }

  /// Converts two accumulator values to `Element`s, with `first` in the low bits.
  [[nodiscard]] BITLANE_DEVICE std::uint32_t pack(float first, float second) const {
    if constexpr (std::is_same_v<Element, Runtime16Bit>) {
      return is_bfloat16 ? formats::BFloat16::pack(first, second)
                         : formats::Float16::pack(first, second);
    } else {
      return Element::pack(first, second);
    }
  }

  [[nodiscard]] BITLANE_DEVICE bool contains(const WorkTileInfo& tile, int column) const {
    return tile.first_column + column < columns;
  }

  [[nodiscard]] BITLANE_DEVICE Element* at(const WorkTileInfo& tile, int row, int column) const {
    return out.at<Element>(tile.first_row + row, tile.part * columns + tile.first_column + column);
  }
};

}  // namespace bitlane::gemm::threadblock
