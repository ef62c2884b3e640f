// The persistent, warp-specialized grouped GEMM for blockwise FP8 and for 4-bit weights. A linear
// layer is the case of one group. The SM90 backend uses TMA, wgmma and clusters. The SM80 backend
// has the same warp roles, and uses cp.async and mma.sync.
//
// Warp roles
//
// Each CTA has two mbarrier pipelines (`arch::Pipeline`) in shared memory. `tile_pipeline` carries
// `WorkTileInfo` records, and each stage of `stage_pipeline` holds the operands of one k-tile.
//
//   Warps  Role            Work                                      tile_pipeline  stage_pipeline
//   -----  --------------  ----------------------------------------  -------------  --------------
//   0      Tile scheduler  Maps the group table to this CTA's tiles  produces       -
//   1      Operand loader  Loads the weights; on SM90, also the      consumes       produces
//                          activations that TMA can load
//   2, 3   Auxiliary       Load FP8 scales; gather (cp.async) or     consumes       produce, if
//          loaders         decode the activations that warp 1 omits                 they have work
//   4...   Consumers       Main loop, reductions and epilogue, in    consumes       consumes
//                          1 to 4 warpgroups
//
// Warps 0 to 3 form the producer warpgroup. On SM90 with one CTA per SM and at least two consumer
// warpgroups, it releases registers to the consumers with setmaxnreg.
//
// Data flow
//
//   TileScheduler --tile_pipeline--> Loader --stage_pipeline--> Mma
//                         |                                      ^
//                         +--------------------------------------+
//
//   Mma --accumulators--> SlicedKReduction --> Reduction --> Epilogue --> global memory
//
// `SlicedKReduction` adds the CTA's sliced-K partitions into the first, and only the warps of that
// partition continue. `Reduction` is split-K across the cluster. Each is a no-op if the
// `TileConfig` does not use it. A tile whose `group` is `kNoRow` ends the persistent loop.
//
// Programmatic dependent launch (PDL)
//
// - Barrier initialization precedes the PDL wait. On SM90, so do the TMA descriptor prefetch on
//   warp 1, and a speculative scheduler pass on warp 3 that prefetches the first tile's weights.
// - Every loader and consumer warp waits at the start of `for_each_tile`.
// - The scheduler warp waits before its first read of the group table. It does not wait if there
//   is no table, or if the table's dependency is `PdlDependency::kNone`.
// - In the SM80 backend, if `is_done` is not null, all warps first wait and read that flag, and
//   exit if it is set.
// - Warp 1 calls `pdl_launch_dependents` after it has issued its last load.
//
// Reading order, with paths relative to include/bitlane
//
//    1. gemm/problem.h, gemm/tile_config.h: the run-time problem and the compile-time configuration
//    2. arch/pipeline.cuh, gemm/threadblock/stages.cuh: the pipeline and the layout of one stage
//    3. gemm/threadblock/scheduler/work_tile.cuh: the unit of work
//    4. gemm/kernel/grouped_gemm.cuh: this file
//    5. gemm/threadblock/scheduler/: tile_scheduler.cuh, grouping.cuh, group_table.cuh
//    6. gemm/threadblock/load/: blockwise_loader.cuh (FP8) or mixed_input_loader.cuh (4-bit), then
//       tma_loader.cuh (SM90) or cp_async_loader.cuh (SM80)
//    7. gemm/threadblock/mainloop/: blockwise_mainloop.cuh or mixed_input_mainloop.cuh, then
//       sliced_k_reduction.cuh and cluster_split_k.cuh
//    8. gemm/threadblock/epilogue/: register_epilogue.cuh, tma_store.cuh, smem_epilogue.cuh
//    9. gemm/kernel/default_grouped_gemm.cuh: the selection of components for a `TileConfig`
//   10. gemm/device/grouped_gemm.cuh: the host-side launcher
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cmath>
#include <cute/arch/cluster_sm90.hpp>

#include "bitlane/arch/copy.cuh"
#include "bitlane/arch/launch.cuh"
#include "bitlane/arch/pipeline.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::kernel {

/// The kernel layer of the grouped GEMM, which only connects the components; see the file comment.
/// `KernelTraits` provides `TileScheduler`, `Loader`, `Mma`, `SlicedKReduction`, `Reduction` and
/// `Epilogue`, and the `Stage` layout and `kStages` count of the stage pipeline. A `Loader`
/// provides:
///
///   kRegisters                    The minimum register count of a producer thread.
///   get_arrival_count(params)     Returns the arrival count of a stage's full barrier.
///   prefetch(params)              Prefetches the TMA descriptors, before the PDL wait (SM90).
///   prefetch_weights_to_l2(...)   Prefetches the first tile's weights, before the PDL wait (SM90).
///   load_operands(...)            Runs on warp 1.
///   load_scales_and_gather(...)   Runs on warps 2 and 3.
template <class KernelTraits>
class GroupedGemm {
  using TileScheduler = typename KernelTraits::TileScheduler;
  using Stage = typename KernelTraits::Stage;
  using Loader = typename KernelTraits::Loader;
  using Mma = typename KernelTraits::Mma;
  using Reduction = typename KernelTraits::Reduction;
  using SlicedKReduction = typename KernelTraits::SlicedKReduction;
  using Epilogue = typename KernelTraits::Epilogue;
  using WorkTileInfo = threadblock::WorkTileInfo;
  using StageState = arch::PipelineState<KernelTraits::kStages>;

  static constexpr bool kIsSm90 = KernelTraits::kIsSm90;
  static constexpr int kTilePipelineStages = 4;
  static constexpr int kLoaderWarps = 3;
  static constexpr int kMmaWarps = Mma::kPartitionsK * Mma::kWarps;
  static constexpr int kProducerWarps = 1 + kLoaderWarps;

 public:
  static constexpr int kThreads = (kProducerWarps + kMmaWarps) * arch::kWarpSize;
  static constexpr int kCtasPerSm = KernelTraits::kCtasPerSm;
  /// With a `minBlocksPerMultiprocessor` of 1 in `__launch_bounds__`, ptxas allocates for the whole
  /// register file, and spills a few registers in kernels with high register pressure. A value of 0
  /// omits the hint. Register reallocation (`setmaxnreg`) on SM90 requires the hint.
#if __CUDA_ARCH__ == 800
  static constexpr bool kHasHighRegisterPressure = Mma::Accumulator::kSize > 32;
#else
  static constexpr bool kHasHighRegisterPressure =
      Mma::Accumulator::kSize >= 32 || (kMmaWarps > 8 && Mma::kPartitionsK < 4);
#endif
  static constexpr int kMinBlocksPerSm = !kIsSm90 && kHasHighRegisterPressure ? 0 : kCtasPerSm;
  static constexpr int kSharedLimit = KernelTraits::kSharedLimit;

  struct Params {
    typename Loader::Params loader;
    typename Epilogue::Params epilogue;
    typename TileScheduler::Params scheduler;
    typename Mma::Params mma;
    int cluster;
    const int* is_done;
  };

  struct SharedStorage {
    typename Stage::SwizzledOperands swizzled_operands[KernelTraits::kStages];
    typename Epilogue::SharedStorage epilogue;
    typename Stage::UnswizzledOperands unswizzled_operands[KernelTraits::kStages];
    typename Reduction::SharedStorage reduction;
    typename SlicedKReduction::SharedStorage sliced_k_reduction;
    WorkTileInfo tiles[kTilePipelineStages];
    arch::Pipeline<kTilePipelineStages> tile_pipeline;
    arch::Pipeline<KernelTraits::kStages> stage_pipeline;
    typename Loader::SharedStorage loader;
  };

  static Params make_params(const Problem& problem, const LaunchConfig& launch_config) {
    return {Loader::make_params(problem, launch_config),
            Epilogue::make_params(problem),
            TileScheduler::make_params(problem, launch_config),
            Mma::make_params(problem),
            launch_config.cluster,
            problem.is_done};
  }

  BITLANE_DEVICE static void run(const Params& params, SharedStorage& storage) {
    const int warp = arch::warp_index();
    if constexpr (kIsSm90) {
      if (warp == 1) Loader::prefetch(params.loader);
    } else if (params.is_done != nullptr) {
      arch::pdl_wait();
      if (__ldcg(params.is_done) != 0) return;
    }
    initialize_barriers(params, storage);

    // The producer warps release most of their registers to the consumer warps. A thread starts
    // with 168 registers if there are two consumer warpgroups, and with 96 if there are four.
    constexpr bool kReallocatesRegisters = kIsSm90 && kMmaWarps >= 8 && kCtasPerSm == 1;
    if (warp < kProducerWarps) {
      if constexpr (kReallocatesRegisters)
        cutlass::arch::warpgroup_reg_dealloc<kMmaWarps == 8 ? Loader::kRegisters : 64>();
      if (warp == 0 || (kIsSm90 && warp == kLoaderWarps)) run_scheduler(params, storage, warp != 0);
      if (warp > 0) run_loader(params, storage, warp - 1);
    } else {
      if constexpr (kReallocatesRegisters)
        cutlass::arch::warpgroup_reg_alloc<kMmaWarps == 8 ? (3 * 168 - Loader::kRegisters) / 2
                                                          : 104>();
      run_consumer(params, storage, warp - kProducerWarps);
    }
  }

 private:
  BITLANE_DEVICE static void initialize_barriers(const Params& params, SharedStorage& storage) {
    if (threadIdx.x == 0) {
      storage.tile_pipeline.init(1, (kLoaderWarps + kMmaWarps) * arch::kWarpSize);
      storage.stage_pipeline.init(
          Loader::get_arrival_count(params.loader),
          (Mma::kAlternatesStages ? Mma::kWarps : kMmaWarps) * arch::kWarpSize);
      storage.loader.init();
      storage.reduction.init(params.cluster);
      if constexpr (kIsSm90) cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    if (kIsSm90 && params.cluster > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  /// Runs the tile scheduler and publishes this CTA's tiles, followed by an end marker. With
  /// `is_prefetch_pass`, a second warp runs the scheduler before the PDL wait and publishes
  /// nothing. This warms the instruction cache and predicts the first tile, whose weights it
  /// prefetches to L2.
  BITLANE_DEVICE static void run_scheduler(const Params& params, SharedStorage& storage,
                                           bool is_prefetch_pass) {
    arch::PipelineState tile_state(storage.tile_pipeline);
    const auto publish_tile = [&](const WorkTileInfo& tile) {
      tile_state.producer_acquire();
      if (arch::lane_index() == 0) {
        storage.tiles[tile_state.stage_index()] = tile;
        tile_state.full_barrier().arrive();
      }
      __syncwarp();
      tile_state.advance();
    };
    TileScheduler::run(params.scheduler, is_prefetch_pass, [&](const WorkTileInfo& tile) {
      if (!is_prefetch_pass) {
        publish_tile(tile);
      } else if (tile.k_tile_count > 0 &&
                 params.scheduler.groups.dependency != PdlDependency::kPreviousKernel) {
        if constexpr (kIsSm90) Loader::prefetch_weights_to_l2(params.loader, storage, tile);
        __syncwarp();
      }
      return !is_prefetch_pass;
    });
    if (is_prefetch_pass) return;
    WorkTileInfo end_marker{};
    end_marker.group = threadblock::kNoRow;
    publish_tile(end_marker);
  }

  BITLANE_DEVICE static void run_loader(const Params& params, SharedStorage& storage, int warp) {
    const auto visit_tiles = [&](auto visit) { for_each_tile(storage, visit); };
    if (warp > 0) {
      Loader::load_scales_and_gather(params.loader, storage, warp - 1, visit_tiles);
    } else {
      Loader::load_operands(params.loader, storage, visit_tiles);
      arch::pdl_launch_dependents();
    }
    arch::cp_async_wait_all();
  }

  /// Executes the PDL wait, then calls `visit(tile)` for each tile of the tile pipeline. `tile`
  /// refers to shared memory for the duration of the call, so it occupies no registers in `visit`.
  template <class Visit>
  BITLANE_DEVICE static void for_each_tile(SharedStorage& storage, Visit visit) {
    arch::pdl_wait();
    for (arch::PipelineState tile_state(storage.tile_pipeline);; tile_state.advance()) {
      tile_state.consumer_wait();
      const WorkTileInfo& tile = storage.tiles[tile_state.stage_index()];
      if (arch::shuffle_index(tile.group, 0) == threadblock::kNoRow) return;
      visit(tile);
      __syncwarp();
      tile_state.empty_barrier().arrive();
    }
  }

  BITLANE_DEVICE static bool is_idle(const Mma& mma, const WorkTileInfo& tile) {
    if constexpr (Mma::kMayBeIdle) return !arch::shuffle_index(mma.is_needed(tile), 0);
    return false;
  }

  BITLANE_DEVICE static void skip_stages(StageState& stage_state, int k_tile_count) {
    for (; k_tile_count > 0; --k_tile_count, stage_state.advance()) {
      stage_state.consumer_wait();
      stage_state.empty_barrier().arrive();
    }
  }

  BITLANE_DEVICE static void run_consumer(const Params& params, SharedStorage& storage, int warp) {
    const Mma mma(params.mma, warp);
    Reduction reduction(storage.reduction, warp % Mma::kWarps, params.cluster);
    Epilogue epilogue(params.epilogue, storage.epilogue, warp % Mma::kWarps);
    StageState stage_state(storage.stage_pipeline);
    const bool is_epilogue_warp = Mma::kPartitionsK == 1 || warp < Mma::kWarps;

    for_each_tile(storage, [&](const WorkTileInfo& tile) {
      const int k_tile_count = arch::shuffle_index(tile.k_tile_count, 0);
      if (is_epilogue_warp) reduction.prepare();
      typename Mma::Accumulator accum;
      accum.fill(tile.group == threadblock::kNanRow ? NAN : 0.0F);
      if (is_idle(mma, tile)) {
        skip_stages(stage_state, k_tile_count);
      } else if (k_tile_count > 0) {
        mma.run(tile, k_tile_count, storage, stage_state, accum);
      }
      SlicedKReduction::reduce(storage.sliced_k_reduction, warp, accum);
      if (!is_epilogue_warp) return;
      reduction.reduce(accum);
      epilogue.store(tile, accum);
    });
    if (is_epilogue_warp) epilogue.finish();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocksPerSm)
    grouped_gemm_kernel(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  // Without the shuffle, the main loop would read a slow special register for this address.
  void* storage =
      __cvta_shared_to_generic(arch::shuffle_index(cute::cast_smem_ptr_to_uint(shared_memory), 0));
  Kernel::run(params, *static_cast<typename Kernel::SharedStorage*>(storage));
}

}  // namespace bitlane::gemm::kernel
