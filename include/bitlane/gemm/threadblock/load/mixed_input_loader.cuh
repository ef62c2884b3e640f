#pragma once

#include "bitlane/gemm/threadblock/load/row_decoder.cuh"
#include "bitlane/gemm/threadblock/load/row_gatherer.cuh"

namespace bitlane::gemm::threadblock {

/// The loader of the mixed-input GEMM. One warp runs `WeightLoader` (a `TmaLoader` or a
/// `CpAsyncLoader`). Whenever that does not load operand A, two more warps do: they decode 4-bit
/// activations with `MayDecode`, and gather 16-bit activations with `MayGather`.
template <class WeightLoader, class Element, class Stage, int Stages, bool MayDecode,
          bool MayGather>
struct MixedInputLoader {
  using Decoder = RowDecoder<Element, Stage, Stages>;
  using Gatherer = RowGatherer<Stage::kTileM, Stage::kWeightTiles>;
  using SharedStorage = typename WeightLoader::SharedStorage;
  static constexpr int kRegisters = MayGather ? 56 : 40;

  struct Params {
    typename WeightLoader::Params weights;
    producers::Fp4Source fp4_activations;
    GatheredRows gathered;
    int k;
  };

  static Params make_params(const Problem& problem, const LaunchConfig& launch_config) {
    return {WeightLoader::make_params(problem, launch_config), problem.mixed_input.a,
            GatheredRows::make(problem, sizeof(Element)), problem.shape.k};
  }

  BITLANE_DEVICE static int get_arrival_count(const Params& params) {
    if (WeightLoader::loads_operand_a(params.weights)) return WeightLoader::kArrivals;
    return WeightLoader::kArrivals +
           (uses_gather(params) ? Gatherer::kArrivals : Decoder::kArrivals);
  }

  BITLANE_DEVICE static void prefetch(const Params& params) {
    WeightLoader::prefetch(params.weights);
  }

  template <class Storage>
  BITLANE_DEVICE static void prefetch_weights_to_l2(const Params& params, Storage& storage,
                                                    const WorkTileInfo& first_tile) {
    WeightLoader::prefetch_weights_to_l2(params.weights, storage, first_tile);
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void load_operands(const Params& params, Storage& storage,
                                           ForEachTile for_each_tile) {
    WeightLoader::run(params.weights, storage, for_each_tile);
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void load_scales_and_gather(const Params& params, Storage& storage,
                                                    int warp_rank, ForEachTile for_each_tile) {
    if constexpr (MayGather) {
      if (uses_gather(params)) return gather_rows(params, storage, warp_rank, for_each_tile);
    }
    if constexpr (MayDecode) {
      if (!WeightLoader::loads_operand_a(params.weights)) {
        Decoder activation_loader(params.fp4_activations, params.k, storage.swizzled_operands,
                                  storage.stage_pipeline, warp_rank);
        return for_each_tile([&](const WorkTileInfo& tile) { activation_loader.load(tile); });
      }
    }
    for_each_tile([](const WorkTileInfo&) {});
  }

 private:
  BITLANE_DEVICE static bool uses_gather(const Params& params) {
    return !WeightLoader::loads_operand_a(params.weights) && params.gathered.bytes.data != nullptr;
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void gather_rows(const Params& params, Storage& storage, int warp_rank,
                                         ForEachTile for_each_tile) {
    arch::PipelineState pipeline_state(storage.stage_pipeline);
    for_each_tile([&](const WorkTileInfo& tile) {
      const Gatherer activation_loader(params.gathered, tile, warp_rank);
      BITLANE_NO_UNROLL
      for (int k_tile = tile.k_tile_begin; k_tile < tile.k_tile_begin + tile.k_tile_count;
           ++k_tile) {
        pipeline_state.producer_acquire();
        activation_loader.load(&storage.swizzled_operands[pipeline_state.stage_index()], k_tile,
                               pipeline_state.full_barrier());
        pipeline_state.advance();
      }
    });
  }
};

}  // namespace bitlane::gemm::threadblock
