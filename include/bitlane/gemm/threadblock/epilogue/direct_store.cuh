#pragma once

#include "bitlane/formats/elements.h"
#include "bitlane/gemm/threadblock/epilogue/tile_output.cuh"

namespace bitlane::gemm::threadblock {

/// Stores accumulators whose MMA rows are output columns, which is the layout with swapped
/// operands. Such tiles write far fewer bytes than they read, so the values go directly from
/// registers to global memory.
template <class Element, class Accumulator>
class DirectStore {
 public:
  using Params = TileOutput<Element>;
  struct SharedStorage {};

  static Params make_params(const Problem& problem) { return Params::make(problem); }

  BITLANE_DEVICE DirectStore(const Params& output, SharedStorage& /*storage*/, int warp)
      : output_(output), first_mma_row_(Accumulator::first_mma_row(warp)) {}

  BITLANE_DEVICE void store(const WorkTileInfo& queued_tile, int first_column,
                            const Accumulator& accum) const {
    const WorkTileInfo tile = queued_tile;
    const int lane = arch::get_opaque_lane_index();
    const int column = first_column + first_mma_row_ + Accumulator::mma_row(0, lane);
    BITLANE_UNROLL
    for (int mma_n = 0; mma_n < Accumulator::kWidth / 8; ++mma_n) {
      const std::uint32_t row_mask = tile.get_row_mask_bits(mma_n * 8) & 0xFFU;
      if (row_mask == 0) continue;
      BITLANE_UNROLL
      for (int first_index = mma_n * 4; first_index < mma_n * 4 + 2; ++first_index) {
        if (((row_mask >> Accumulator::mma_column(first_index % 2, lane)) & 1) == 0) continue;
        Element* destination = output_.at(tile, Accumulator::mma_column(first_index, lane), column);
        BITLANE_UNROLL
        for (int row_group = 0; row_group < Accumulator::kMmaRows / 8; ++row_group) {
          const int index =
              row_group / 2 * Accumulator::kMmaTileSize + row_group % 2 * 2 + first_index;
          if (output_.contains(tile, column + Accumulator::get_row_group_offset(index))) {
            destination[Accumulator::get_row_group_offset(index)] = {
                static_cast<decltype(Element::bits)>(output_.pack(accum.values[index], 0))};
          }
        }
      }
    }
  }

  BITLANE_DEVICE void finish() const {}

 private:
  const Params& output_;
  int first_mma_row_;
};

}  // namespace bitlane::gemm::threadblock
