#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "bitlane/gemm/threadblock/scheduler/grouping.cuh"

namespace bitlane::gemm::threadblock {

/// Generates this CTA's work tiles from a grouping. One warp runs it, ahead of all other warps.
///
/// A work index identifies a row block and a column tile. Work indices are ordered by raster group,
/// and within a raster group in serpentine order: down one column of tiles and up the next. So
/// concurrent CTAs read few distinct weights, and any two consecutive work indices of a raster
/// group share an operand. Clusters take work indices round-robin and never wait for each other, so
/// they need not be co-resident.
template <template <int> class Grouping, class TileShape, ClusterMode Cluster>
class TileScheduler {
 public:
  static_assert(TileShape::kM <= WorkTileInfo::kMaxRows);

  struct Params {
    Shape shape;
    GroupTable groups;
    cutlass::FastDivmod column_tiles;
    cutlass::FastDivmod splits;
    int part_width;
    int tiles_per_part;
    int k_tile_count;
    bool use_raster_groups;
    bool can_multicast_a;  ///< False for gathered rows, which cannot be multicast.
  };

  static Params make_params(const Problem& problem, const LaunchConfig& launch_config) {
    const bool gated = problem.epilogue_params.gated;
    const int part_width = TileShape::kN / (gated ? 2 : 1);
    const int tiles_per_part = ceil_div(problem.shape.n, part_width);
    return {.shape = problem.shape,
            .groups = problem.groups,
            .column_tiles = cutlass::FastDivmod(tiles_per_part * (gated ? 1 : problem.shape.parts)),
            .splits = cutlass::FastDivmod(kUsesSplitK ? launch_config.cluster : 1),
            .part_width = part_width,
            .tiles_per_part = tiles_per_part,
            .k_tile_count = ceil_div(problem.shape.k, TileShape::kK),
            .use_raster_groups = !launch_config.single_wave,
            .can_multicast_a = problem.row_sources == nullptr};
  }

  /// Calls `publish(tile)` for each work tile in order, until it returns false. With
  /// `is_prefetch_pass`, the scheduler skips the PDL wait, so its tiles are only predictions.
  template <class Publish>
  BITLANE_DEVICE static void run(const Params& params, bool is_prefetch_pass, Publish publish) {
    const SplitKRange split_range = get_split_range(params);
    const GroupTable& table = params.groups;
    Groups groups(params.shape, {table.entries, table.kind,
                                 is_prefetch_pass ? PdlDependency::kNone : table.dependency});
    const int stride = divide_by_splits(params, gridDim.x);
    for (int work_index = divide_by_splits(params, blockIdx.x);; work_index += stride) {
      TileCoord own_coord = get_tile_coord(params, groups, kPaired ? work_index & ~1 : work_index);
      if (own_coord.column_tile < 0) return;
      TileCoord peer_coord;
      if constexpr (kPaired) {
        peer_coord = get_tile_coord(params, groups, work_index | 1);
        peer_coord.column_tile = max(peer_coord.column_tile, 0);
        if (work_index % 2 == 1) {
          const TileCoord even_coord = own_coord;
          own_coord = peer_coord;
          peer_coord = even_coord;
        }
      }
      if (!publish_tiles(params, split_range, own_coord, peer_coord, publish)) return;
    }
  }

 private:
  using Groups = Grouping<TileShape::kM>;
  static constexpr bool kPaired = Cluster == ClusterMode::kShareOperand;
  static constexpr bool kUsesSplitK = Cluster == ClusterMode::kSplitK;
  static constexpr int kMaskWords = RowBlock<TileShape::kM>::kMaskWords;

  /// This CTA's portion of every tile under split-K: the k-tiles that it multiplies and the rows
  /// that it stores.
  struct SplitKRange {
    int k_tile_begin;
    int k_tile_count;
    std::uint32_t row_mask[kMaskWords];
  };

  struct TileCoord {
    RowBlock<TileShape::kM> row_block;
    int column_tile = -1;
  };

  BITLANE_DEVICE static int divide_by_splits(const Params& params, int count) {
    return kUsesSplitK ? params.splits.div(count) : count;
  }

  /// Assigns the rows to the splits round-robin in groups of 8, as `ClusterSplitKReduction` does.
  BITLANE_DEVICE static SplitKRange get_split_range(const Params& params) {
    const int split = kUsesSplitK ? params.splits.rem(blockIdx.x) : 0;
    SplitKRange split_range{.k_tile_begin = divide_by_splits(params, params.k_tile_count * split)};
    split_range.k_tile_count =
        divide_by_splits(params, params.k_tile_count * (split + 1)) - split_range.k_tile_begin;
    BITLANE_UNROLL
    for (int word = 0; word < kMaskWords; ++word) {
      const int row_group = (word * arch::kWarpSize + arch::lane_index()) / 8;
      split_range.row_mask[word] =
          kUsesSplitK ? __ballot_sync(arch::kAllLanes, params.splits.rem(row_group) == split) : ~0U;
    }
    return split_range;
  }

  BITLANE_DEVICE static TileCoord get_tile_coord(const Params& params, Groups& groups,
                                                 int work_index) {
    const RasterGroup raster_group =
        groups.find_raster_group(params.column_tiles.div(work_index), params.use_raster_groups);
    if (raster_group.block_count == 0) return {};
    const int raster_index = work_index - raster_group.first_block * params.column_tiles.divisor;
    const int column_tile =
        raster_group.block_count == 1 ? raster_index : raster_index / raster_group.block_count;
    const int block_offset = raster_index - column_tile * raster_group.block_count;
    const int block =
        raster_group.first_block +
        (column_tile % 2 == 0 ? block_offset : raster_group.block_count - 1 - block_offset);
    return {groups.make_row_block(block), column_tile};
  }

  BITLANE_DEVICE static WorkTileInfo make_tile(const Params& params, const SplitKRange& split_range,
                                               const TileCoord& coord) {
    const int part = coord.column_tile >= params.tiles_per_part ? 1 : 0;
    return {.first_row = coord.row_block.first_row(),
            .first_column = (coord.column_tile - part * params.tiles_per_part) * params.part_width,
            .part = part,
            .part_width = params.part_width,
            .k_tile_begin = split_range.k_tile_begin,
            .k_tile_count = split_range.k_tile_count,
            .row_count = coord.row_block.row_count()};
  }

  BITLANE_DEVICE static SharedOperand find_shared_operand(const Params& params,
                                                          const WorkTileInfo& tile,
                                                          const TileCoord& own_coord,
                                                          const TileCoord& peer_coord,
                                                          int peer_group) {
    const bool same_group = peer_group < 0 || peer_group == tile.group;
    if (same_group && own_coord.column_tile == peer_coord.column_tile) return SharedOperand::kB;
    const bool same_rows =
        params.can_multicast_a && tile.first_row == peer_coord.row_block.first_row();
    return same_rows ? SharedOperand::kA : SharedOperand::kNone;
  }

  /// Publishes one work tile for each group among the rows of `own_coord`. A multicast writes to
  /// the same stage in both CTAs, so a pair must process the same number of k-tiles: the CTA with
  /// fewer groups adds tiles with an empty row mask. Returns false if `publish` did.
  template <class Publish>
  BITLANE_DEVICE static bool publish_tiles(const Params& params, const SplitKRange& split_range,
                                           TileCoord& own_coord, TileCoord& peer_coord,
                                           Publish publish) {
    WorkTileInfo tile = make_tile(params, split_range, own_coord);
    while (true) {
      const int own_group = own_coord.row_block.find_next_group();
      const int peer_group = kPaired ? peer_coord.row_block.find_next_group() : kNoRow;
      if (own_group == kNoRow && peer_group < 0) return true;

      tile.group = own_group < 0 && peer_group >= 0 ? peer_group : own_group;
      tile.shared = SharedOperand::kNone;
      if (tile.group < 0) {
        tile.k_tile_count = 0;
      } else if (kPaired) {
        tile.shared = find_shared_operand(params, tile, own_coord, peer_coord, peer_group);
        if (peer_group >= 0) peer_coord.row_block.remove_group(peer_group);
      }
      own_coord.row_block.write_row_mask(tile.group, tile);
      BITLANE_UNROLL
      for (int word = 0; word < kMaskWords; ++word)
        tile.row_mask[word] &= split_range.row_mask[word];
      own_coord.row_block.remove_group(tile.group);
      if (!publish(tile)) return false;
    }
  }
};

}  // namespace bitlane::gemm::threadblock
