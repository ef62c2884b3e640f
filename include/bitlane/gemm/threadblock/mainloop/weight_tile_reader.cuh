#pragma once

#include <cstddef>

#include "bitlane/arch/warp.cuh"
#include "bitlane/formats/fp4_weight_tile.h"

namespace bitlane::gemm::threadblock {

/// Reads a thread's weights from a `MixedInputStage`. The layout of `Accumulator` determines which
/// row groups the thread's warp processes.
template <class Stage, class Accumulator>
class WeightTileReader {
  using WeightTile = formats::Fp4WeightTile;
  static_assert(WeightTile::kRowGroups % Accumulator::kMmaTilesM == 0);

 public:
  /// A thread's codes and scales for one row group of one weight tile.
  struct WeightFragment {
    WeightTile::Codes codes;
    WeightTile::Scales scales;
  };

  /// The `weight_tile` index of `read` counts along K from `first_weight_tile`.
  BITLANE_DEVICE WeightTileReader(int first_row_group, int first_weight_tile)
      : codes_offset_(get_thread_offset(first_row_group, first_weight_tile,
                                        offsetof(WeightTile, codes), sizeof(WeightTile::Codes), 1)),
        scales_offset_(get_thread_offset(first_row_group, first_weight_tile,
                                         offsetof(WeightTile, scales), sizeof(WeightTile::Scales),
                                         4)) {}

  [[nodiscard]] BITLANE_DEVICE WeightFragment
  read(const typename Stage::UnswizzledOperands& weights, int weight_tile, int mma_m) const {
    const int mma_row = mma_m * Accumulator::kMmaTileStride;
    const auto* tile_base = reinterpret_cast<const char*>(
        &weights.weight_tiles[mma_row / WeightTile::kSize][weight_tile]);
    const int row_group = mma_row % WeightTile::kSize / WeightTile::kRowGroupRows;
    return {reinterpret_cast<const WeightTile::Codes*>(tile_base + codes_offset_)[row_group * 32],
            reinterpret_cast<const WeightTile::Scales*>(tile_base + scales_offset_)[row_group * 8]};
  }

 private:
  /// Returns the byte offset from the start of a stage's weights to this thread's first item in the
  /// `WeightTile` member at `member_offset`. `lanes_per_item` adjacent lanes share each item.
  BITLANE_DEVICE static int get_thread_offset(int row_group, int weight_tile, int member_offset,
                                              int item_bytes, int lanes_per_item) {
    const int item = (row_group % WeightTile::kRowGroups * arch::kWarpSize + arch::lane_index()) /
                     lanes_per_item;
    weight_tile += row_group / WeightTile::kRowGroups * Stage::kWeightTiles;
    return arch::make_opaque(weight_tile * static_cast<int>(sizeof(WeightTile)) + member_offset +
                             item * item_bytes);
  }

  int codes_offset_;
  int scales_offset_;
};

}  // namespace bitlane::gemm::threadblock
