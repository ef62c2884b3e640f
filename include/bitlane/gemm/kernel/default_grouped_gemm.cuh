#pragma once

#include <cutlass/arch/arch.h>
#include <cutlass/gemm_coord.h>

#include <algorithm>
#include <type_traits>

#include "bitlane/arch/sm80/warp_mma.cuh"
#include "bitlane/arch/sm90/warpgroup_mma.cuh"
#include "bitlane/gemm/kernel/grouped_gemm.cuh"
#include "bitlane/gemm/threadblock/epilogue/direct_store.cuh"
#include "bitlane/gemm/threadblock/epilogue/fp8_block_store.cuh"
#include "bitlane/gemm/threadblock/epilogue/register_epilogue.cuh"
#include "bitlane/gemm/threadblock/epilogue/smem_epilogue.cuh"
#include "bitlane/gemm/threadblock/epilogue/tma_store.cuh"
#include "bitlane/gemm/threadblock/load/blockwise_loader.cuh"
#include "bitlane/gemm/threadblock/load/cp_async_loader.cuh"
#include "bitlane/gemm/threadblock/load/mixed_input_loader.cuh"
#include "bitlane/gemm/threadblock/load/tma_descriptors.cuh"
#include "bitlane/gemm/threadblock/load/tma_loader.cuh"
#include "bitlane/gemm/threadblock/mainloop/blockwise_mainloop.cuh"
#include "bitlane/gemm/threadblock/mainloop/cluster_split_k.cuh"
#include "bitlane/gemm/threadblock/mainloop/mixed_input_mainloop.cuh"
#include "bitlane/gemm/threadblock/mainloop/mixed_input_sm80_loop.cuh"
#include "bitlane/gemm/threadblock/mainloop/mixed_input_sm90_loop.cuh"
#include "bitlane/gemm/threadblock/mainloop/sliced_k_reduction.cuh"
#include "bitlane/gemm/threadblock/scheduler/tile_scheduler.cuh"
#include "bitlane/gemm/threadblock/stages.cuh"
#include "bitlane/gemm/tile_config.h"

namespace bitlane::gemm::kernel {

/// `Sm90` selects wgmma, TMA and clusters. `Sm80` selects `mma.sync` and `cp.async`, and runs on
/// Ampere and all later GPUs.
template <class ArchTag>
inline constexpr bool kIsSm90Arch = std::is_same_v<ArchTag, cutlass::arch::Sm90>;

template <TileConfig Config>
using TileShape = cutlass::gemm::GemmShape<Config.m, Config.n, Config.k>;

/// Selects the store of the register epilogue. `ElementOut` is a 16-bit type, or E4M3 for blockwise
/// FP8 output.
template <class ElementOut, class Fragment, int Warps, TileConfig Config>
using DefaultStore = std::conditional_t<
    std::is_same_v<ElementOut, formats::E4M3>,
    threadblock::Fp8BlockStore<Fragment, Warps, Config.swap_ab>,
    std::conditional_t<
        Config.store_buffers == 0, threadblock::DirectStore<ElementOut, Fragment>,
        threadblock::TmaStore<ElementOut, Fragment, Warps, Config.store_buffers, Config.swap_ab>>>;

/// Selects the epilogue for `Kind`. `SmemEpilogue` selects its output format at run time, and so
/// ignores `ElementOut`.
template <class ArchTag, EpilogueKind Kind, class ElementOut, class Accumulator, int Warps,
          TileConfig Config>
using DefaultEpilogue = std::conditional_t<
    Kind == EpilogueKind::kGeneric,
    threadblock::SmemEpilogue<Accumulator, Warps, Config.swap_ab, kIsSm90Arch<ArchTag> ? 32 : 16>,
    threadblock::RegisterEpilogue<
        DefaultStore<ElementOut,
                     std::conditional_t<Kind == EpilogueKind::kActivating,
                                        threadblock::HalfAccumulator<Accumulator, Config.swap_ab>,
                                        Accumulator>,
                     Warps, Config>,
        Accumulator, Config.swap_ab, Kind == EpilogueKind::kActivating>>;

/// The kernel components and the stage count that follow from `MainLoop`, for either operand
/// format.
template <class ArchTag, class StageLayout, class MainLoop, EpilogueKind Kind, class ElementOut,
          template <int> class Grouping, TileConfig Config>
struct CommonKernelTraits {
  static constexpr bool kIsSm90 = kIsSm90Arch<ArchTag>;
  static_assert(kIsSm90 || (Config.swap_ab && Config.store_buffers == 0 && !Config.decodes_rows &&
                            Config.cluster_mode == ClusterMode::kNone),
                "this TileConfig requires wgmma, TMA or clusters");

  using Mma = MainLoop;
  using Stage = StageLayout;
  using Accumulator = typename Mma::Accumulator;
  using TileScheduler =
      threadblock::TileScheduler<Grouping, TileShape<Config>, Config.cluster_mode>;
  using Reduction = std::conditional_t<
      Config.cluster_mode == ClusterMode::kSplitK,
      threadblock::ClusterSplitKReduction<Accumulator, Mma::kWarps, Config.max_split_k>,
      threadblock::NoReduction>;
  using SlicedKReduction =
      threadblock::SlicedKReduction<Accumulator, Mma::kWarps, Mma::kPartitionsK>;
  using Epilogue = DefaultEpilogue<ArchTag, Kind, ElementOut, Accumulator, Mma::kWarps, Config>;

  static constexpr int kCtasPerSm = Config.ctas_per_sm;
  /// The shared memory per CTA, in bytes. An SM has 228 KB on SM90 and at least 100 KB (SM86 and
  /// SM89) otherwise, of which CUDA reserves 1 KB per CTA.
  static constexpr int kSharedLimit = ((kIsSm90 ? 228 : 100) / kCtasPerSm - 1) * 1024;
  static constexpr int kTilePipelineBytes = 512;
  static constexpr int kMaxStages =
      (kSharedLimit - kTilePipelineBytes - sizeof(typename Epilogue::SharedStorage) -
       sizeof(typename Reduction::SharedStorage) -
       sizeof(typename SlicedKReduction::SharedStorage)) /
      (sizeof(typename Stage::SwizzledOperands) + sizeof(typename Stage::UnswizzledOperands) +
       3 * sizeof(arch::Barrier));
  /// Warps that process alternate k-tiles must each use the same stages in every phase, so on SM90
  /// the stage count is a multiple of this value.
  static constexpr int kStageMultiple =
      std::max(Mma::kAlternatesStages ? Mma::kPartitionsK : 1, Config.decodes_rows ? 2 : 1);
  static constexpr int kStages =
      kIsSm90 ? kMaxStages / kStageMultiple * kStageMultiple : std::min(kMaxStages, 5);
  static_assert(
      kStages >= 2 * (Mma::kAlternatesStages ? Mma::kPartitionsK : 1),
      "each sliced-K partition needs two stages: it releases one only after it starts the next");
};

/// Assembles the grouped GEMM kernel for 8-bit operands with blockwise scales.
template <class ArchTag, class Element, EpilogueKind Kind, class ElementOut,
          template <int> class Grouping, TileConfig Config>
struct DefaultBlockwiseGemm {
  static constexpr bool kHasFusedEpilogue = Kind != EpilogueKind::kBiasOnly;
  using Stage = threadblock::BlockwiseStage<TileShape<Config>, kHasFusedEpilogue>;
  using Instruction =
      std::conditional_t<kIsSm90Arch<ArchTag>,
                         arch::WarpgroupMma<Element, Config.instruction_width>,
                         arch::Fp8WarpMma<Config.instruction_width,
                                          ceil_div(Config.n, arch::kBlockwiseMmaTileStride)>>;
  using Mma = threadblock::BlockwiseMainloop<Instruction, Stage, Config.swap_ab>;
  using Common = CommonKernelTraits<ArchTag, Stage, Mma, Kind, ElementOut, Grouping, Config>;
  using OperandLoader =
      std::conditional_t<kIsSm90Arch<ArchTag>,
                         threadblock::TmaLoader<threadblock::Fp8TmaDescriptors<Stage>,
                                                Common::kStages, Config.cluster_mode>,
                         threadblock::CpAsyncLoader<threadblock::Fp8CpAsyncLayout<Stage>>>;
  struct KernelTraits : Common {
    using Loader = threadblock::BlockwiseLoader<OperandLoader, Stage, Common::kStages,
                                                kHasFusedEpilogue || !kIsSm90Arch<ArchTag>>;
  };
  using Kernel = GroupedGemm<KernelTraits>;
};

/// Assembles the grouped GEMM kernel for 4-bit weights in `ElementFormat`. The weights are decoded
/// to `Element`, which is the type of the MMA operands and of the output.
template <class ArchTag, class Element, class ElementFormat, EpilogueKind Kind,
          template <int> class Grouping, TileConfig Config>
struct DefaultMixedInputGemm {
  static_assert(Config.swap_ab,
                "swap_ab is required: only the MMA's A operand can come from registers");
  using Stage = threadblock::MixedInputStage<TileShape<Config>>;
  template <template <class, class, class, class, int, int> class Loop>
  using MixedInputMma =
      threadblock::MixedInputMainloop<Loop, Element, ElementFormat, Stage, Config.warpgroups,
                                      Config.partitions_k, Kind == EpilogueKind::kActivating>;
  using Mma =
      std::conditional_t<kIsSm90Arch<ArchTag>, MixedInputMma<threadblock::MixedInputSm90Loop>,
                         MixedInputMma<threadblock::MixedInputSm80Loop>>;
  /// The MoE layer stores the intermediate activations of fp16 tokens as bf16.
  using ElementOut = std::conditional_t<Kind == EpilogueKind::kActivating &&
                                            std::is_same_v<Element, formats::Float16>,
                                        threadblock::Runtime16Bit, Element>;
  using Common = CommonKernelTraits<ArchTag, Stage, Mma, Kind, ElementOut, Grouping, Config>;
  using WeightLoader =
      std::conditional_t<kIsSm90Arch<ArchTag>,
                         threadblock::TmaLoader<threadblock::Fp4TmaDescriptors<Stage>,
                                                Common::kStages, Config.cluster_mode>,
                         threadblock::CpAsyncLoader<threadblock::Fp4CpAsyncLayout<Stage>>>;
  struct KernelTraits : Common {
    using Loader =
        threadblock::MixedInputLoader<WeightLoader, Element, Stage, Common::kStages,
                                      Config.decodes_rows,
                                      Kind != EpilogueKind::kBiasOnly || !kIsSm90Arch<ArchTag>>;
  };
  using Kernel = GroupedGemm<KernelTraits>;
};

}  // namespace bitlane::gemm::kernel
