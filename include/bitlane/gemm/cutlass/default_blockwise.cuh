#pragma once

#include <cute/tensor.hpp>  // The next header requires this one.
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>

#include "bitlane/formats/cutlass_types.cuh"
#include "bitlane/formats/fp8_block.h"
#include "bitlane/gemm/cutlass/cutlass_gemm.cuh"
#include "bitlane/gemm/tile_config.h"

namespace bitlane::gemm::collective {

/// The main loop and epilogue schedules, which are the only architecture-specific types.
template <class ArchTag>
struct BlockwiseSchedules;

template <>
struct BlockwiseSchedules<cutlass::arch::Sm90> {
  using MainLoop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <>
struct BlockwiseSchedules<cutlass::arch::Sm100> {
  using MainLoop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

template <>
struct BlockwiseSchedules<cutlass::arch::Sm120> {
  using MainLoop = cutlass::gemm::KernelScheduleSm120Blockwise;
  using Epilogue = cutlass::epilogue::collective::EpilogueScheduleAuto;
};

/// Assembles CUTLASS's grouped GEMM for blockwise FP8. The scales are K-major, as in bitlane's own
/// layout. CUTLASS then copies them one element at a time, so a group may start and end at any row.
template <class ArchTag, class ElementOut, TileConfig Config>
struct DefaultBlockwise {
  using Code = cutlass::float_e4m3_t;
  using Out = formats::CutlassType<ElementOut>;
  using RowMajor = cutlass::layout::RowMajor;
  using Tile = cute::Shape<cute::Int<Config.m>, cute::Int<Config.n>, cute::Int<Config.k>>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Scales =
      cutlass::detail::Sm1xxBlockwiseScaleConfig<1, formats::Fp8Block::kSize,
                                                 formats::Fp8Block::kSize, cute::UMMA::Major::K,
                                                 cute::UMMA::Major::K>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      ArchTag, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, 8, Out,
      RowMajor*, 8, typename BlockwiseSchedules<ArchTag>::Epilogue>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      ArchTag, cutlass::arch::OpClassTensorOp, Code, cute::tuple<RowMajor*, Scales::LayoutSFA*>, 16,
      Code, cute::tuple<cutlass::layout::ColumnMajor*, Scales::LayoutSFB*>, 16, float, Tile,
      Cluster, AutoStageCount<Epilogue>,
      typename BlockwiseSchedules<ArchTag>::MainLoop>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>, MainLoop, Epilogue>;
};

}  // namespace bitlane::gemm::collective
