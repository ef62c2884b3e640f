#pragma once

#include "bitlane/gemm/threadblock/load/row_gatherer.cuh"
#include "bitlane/gemm/threadblock/load/scale_loader.cuh"

namespace bitlane::gemm::threadblock {

/// The loader of the blockwise FP8 GEMM. One warp runs `OperandLoader` (a `TmaLoader` or a
/// `CpAsyncLoader`), and two warps load the scales. With `MayGather`, those two warps also gather
/// operand A whenever `OperandLoader` does not load it.
template <class OperandLoader, class Stage, int Stages, bool MayGather>
struct BlockwiseLoader {
  using Scales = ScaleLoader<Stage, Stages>;
  using Gatherer = RowGatherer<Stage::kTileM, 1>;
  using SharedStorage = typename OperandLoader::SharedStorage;
  static constexpr int kRegisters = MayGather ? 72 : 40;

  struct Params {
    typename OperandLoader::Params operands;
    typename Scales::Params scales;
    GatheredRows gathered;
  };

  static Params make_params(const Problem& problem, const LaunchConfig& launch_config) {
    return {OperandLoader::make_params(problem, launch_config), Scales::make_params(problem),
            GatheredRows::make(problem, 1)};
  }

  BITLANE_DEVICE static int get_arrival_count(const Params& params) {
    return OperandLoader::kArrivals + Scales::kArrivals +
           (OperandLoader::loads_operand_a(params.operands) ? 0 : Gatherer::kArrivals);
  }

  BITLANE_DEVICE static void prefetch(const Params& params) {
    OperandLoader::prefetch(params.operands);
  }

  template <class Storage>
  BITLANE_DEVICE static void prefetch_weights_to_l2(const Params& params, Storage& storage,
                                                    const WorkTileInfo& first_tile) {
    Scales::prefetch_weights_to_l2(params.scales, first_tile);
    OperandLoader::prefetch_weights_to_l2(params.operands, storage, first_tile);
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void load_operands(const Params& params, Storage& storage,
                                           ForEachTile for_each_tile) {
    OperandLoader::run(params.operands, storage, for_each_tile);
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void load_scales_and_gather(const Params& params, Storage& storage,
                                                    int warp_rank, ForEachTile for_each_tile) {
    Scales scales(params.scales, storage.unswizzled_operands, storage.stage_pipeline, warp_rank);
    if (MayGather && !OperandLoader::loads_operand_a(params.operands)) {
      for_each_tile([&](const WorkTileInfo& tile) {
        const Gatherer gatherer(params.gathered, tile, warp_rank);
        scales.load(tile, gatherer, [&](int stage_index, int k_tile, arch::Barrier& full_barrier) {
          gatherer.load(storage.swizzled_operands[stage_index].a, k_tile, full_barrier);
        });
      });
    } else {
      for_each_tile([&](const WorkTileInfo& tile) { scales.load(tile); });
    }
  }
};

}  // namespace bitlane::gemm::threadblock
