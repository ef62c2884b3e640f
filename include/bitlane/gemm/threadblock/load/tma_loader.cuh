#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "bitlane/arch/pipeline.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/load/l2_policy.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// Loads both operands with TMA, from one warp. `Descriptors` defines the contents of a stage: its
/// `load_a` and `load_b` call `copy(map, hint, destination, coordinates...)` for each TMA box, and
/// transfer `get_stage_bytes()` bytes in total. Its `l2_policy` limits how far ahead the loader
/// reads.
///
/// If a pair of CTAs shares an operand, the first CTA multicasts it after the second has signaled
/// that its own copy of the stage is empty. Only the loaders take part in this handshake, so the
/// rest of the kernel is independent of the pairing.
template <class Descriptors, int Stages, ClusterMode Cluster>
class TmaLoader {
 public:
  using Params = Descriptors;
  static constexpr int kArrivals = 1;

  struct SharedStorage {
    arch::Barrier peer_empty_barriers[Stages];

    BITLANE_DEVICE void init() {
      if constexpr (kPaired) {
        for (arch::Barrier& barrier : peer_empty_barriers) barrier.init(1);
      }
    }
  };

  static Params make_params(const Problem& problem, const LaunchConfig& launch_config) {
    return Descriptors::make(problem, launch_config);
  }

  BITLANE_DEVICE static bool loads_operand_a(const Descriptors& descriptors) {
    return descriptors.has_operand_a;
  }

  BITLANE_DEVICE static void prefetch(const Descriptors& descriptors) {
    if (cute::elect_one_sync() == 0) return;
    cute::prefetch_tma_descriptor(&descriptors.a);
    cute::prefetch_tma_descriptor(&descriptors.b);
  }

  /// Prefetches the weights of the first k-tiles of `first_tile`, which uses the memory bandwidth
  /// while the previous kernel finishes. See `arch::prefetch_to_l2`. Prefetching the activations as
  /// well is slower.
  template <class Storage>
  BITLANE_DEVICE static void prefetch_weights_to_l2(const Descriptors& descriptors,
                                                    Storage& storage,
                                                    const WorkTileInfo& first_tile) {
    if (cute::elect_one_sync() == 0) return;
    const auto prefetch = [](const CUtensorMap& map, CacheHint, void*, auto... coordinates) {
      cute::SM90_TMA_LOAD::PREFETCH::copy(&map, coordinates...);
    };
    const int k_tile_end = first_tile.k_tile_begin +
                           min(first_tile.k_tile_count, descriptors.l2_policy.prefetch_k_tiles);
    BITLANE_NO_UNROLL
    for (int k_tile = first_tile.k_tile_begin; k_tile < k_tile_end;
         k_tile += descriptors.l2_policy.k_tiles_per_fetch) {
      descriptors.load_b(prefetch, storage, 0, first_tile, k_tile);
    }
  }

  template <class Storage, class ForEachTile>
  BITLANE_DEVICE static void run(const Descriptors& descriptors, Storage& storage,
                                 ForEachTile for_each_tile) {
    arch::PipelineState pipeline_state(storage.stage_pipeline);
    arch::PipelineState oldest_stage(storage.stage_pipeline);
    const int max_in_flight = min(descriptors.l2_policy.stages_in_flight, Stages);
    int stages_in_flight = 0;
    std::uint32_t peer_phases = 0;  // Bit i is the phase of `peer_empty_barriers[i]`.
    for_each_tile([&](const WorkTileInfo& queued_tile) {
      const WorkTileInfo tile = queued_tile;
      BITLANE_NO_UNROLL
      for (int k_tile = tile.k_tile_begin; k_tile < tile.k_tile_begin + tile.k_tile_count;
           ++k_tile) {
        pipeline_state.producer_acquire();
        if (stages_in_flight < max_in_flight) {
          ++stages_in_flight;
        } else if (max_in_flight < Stages) {
          oldest_stage.consumer_wait();
          oldest_stage.advance();
        }
        if (cute::elect_one_sync() != 0)
          load_stage(descriptors, storage, pipeline_state, tile, k_tile, peer_phases);
        if (is_multicast_sender(tile)) peer_phases ^= 1U << pipeline_state.stage_index();
        __syncwarp();
        pipeline_state.advance();
      }
    });
  }

 private:
  static constexpr bool kPaired = Cluster == ClusterMode::kShareOperand;
  static constexpr std::uint16_t kMulticastMask = 0b11;

  BITLANE_DEVICE static bool is_multicast_sender(const WorkTileInfo& tile) {
    return kPaired && tile.shared != SharedOperand::kNone && blockIdx.x % 2 == 0;
  }

  template <class Storage>
  BITLANE_DEVICE static void load_stage(const Descriptors& descriptors, Storage& storage,
                                        arch::PipelineState<Stages>& pipeline_state,
                                        const WorkTileInfo& tile, int k_tile,
                                        std::uint32_t peer_phases) {
    const int stage_index = pipeline_state.stage_index();
    std::uint64_t* full_barrier = pipeline_state.full_barrier().native();
    const SharedOperand shared = kPaired ? tile.shared : SharedOperand::kNone;
    arch::Barrier& peer_empty_barrier = storage.loader.peer_empty_barriers[stage_index];
    if (shared != SharedOperand::kNone && !is_multicast_sender(tile))
      peer_empty_barrier.arrive_remote(0);
    pipeline_state.full_barrier().arrive_and_expect_tx(descriptors.get_stage_bytes());
    const auto copy = [&](const CUtensorMap& map, CacheHint hint, void* destination,
                          auto... coordinates) {
      cute::SM90_TMA_LOAD::copy(&map, full_barrier, static_cast<std::uint64_t>(hint), destination,
                                coordinates...);
    };
    if (shared != SharedOperand::kB) descriptors.load_b(copy, storage, stage_index, tile, k_tile);
    if (shared != SharedOperand::kA) descriptors.load_a(copy, storage, stage_index, tile, k_tile);
    if (!is_multicast_sender(tile)) return;

    peer_empty_barrier.wait((peer_phases >> stage_index) & 1);
    const auto multicast = [&](const CUtensorMap& map, CacheHint hint, void* destination,
                               auto... coordinates) {
      cute::SM90_TMA_LOAD_MULTICAST::copy(&map, full_barrier, kMulticastMask,
                                          static_cast<std::uint64_t>(hint), destination,
                                          coordinates...);
    };
    if (shared == SharedOperand::kA) {
      descriptors.load_a(multicast, storage, stage_index, tile, k_tile);
    } else {
      descriptors.load_b(multicast, storage, stage_index, tile, k_tile);
    }
  }
};

}  // namespace bitlane::gemm::threadblock
