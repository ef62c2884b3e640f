#pragma once

#include <type_traits>

#include "bitlane/formats/cutlass_types.cuh"
#include "bitlane/gemm/cutlass/cutlass_gemm.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/tile_config.h"

namespace bitlane::gemm::collective {

/// Assembles CUTLASS's dense NVFP4 GEMM for Blackwell's block-scaled tensor cores. On SM100, a tile
/// has M = 256 and runs on a pair of SMs.
template <class ArchTag, class ElementOut, TileConfig Config>
struct DefaultNvfp4 {
  static constexpr bool kIsSm100 = std::is_same_v<ArchTag, cutlass::arch::Sm100>;
  static_assert(Config.m == (kIsSm100 ? 256 : 128));

  using Element = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Out = formats::CutlassType<ElementOut>;
  using RowMajor = cutlass::layout::RowMajor;
  using Tile = cute::Shape<cute::Int<Config.m>, cute::Int<Config.n>, cute::Int<Config.k>>;
  using BlockTile = cute::Shape<cute::_128, cute::Int<Config.n>, cute::Int<Config.k>>;
  using Cluster = cute::Shape<cute::Int<Config.m / 128>, cute::_1, cute::_1>;

  /// The epilogue visitor tree computes `a.global_scale * b.global_scale * accumulator + bias` in
  /// fp32. Each of the three pointers may be null.
  using Fusion = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<cutlass::homogeneous_multiply_add, Out, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      cutlass::epilogue::fusion::Sm90ScalarBroadcast<float,
                                                     cute::Stride<cute::_0, cute::_0, cute::_0>, 2>,
      cutlass::epilogue::fusion::Sm90AccFetch,
      cutlass::epilogue::fusion::Sm90RowBroadcast<0, BlockTile, Out, float>>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      ArchTag, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, 8, Out,
      RowMajor, 8,
      std::conditional_t<kIsSm100, cutlass::epilogue::TmaWarpSpecialized2Sm,
                         cutlass::epilogue::TmaWarpSpecializedCooperative>,
      Fusion>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      ArchTag, cutlass::arch::OpClassBlockScaledTensorOp, Element, RowMajor, 32, Element,
      cutlass::layout::ColumnMajor, 32, float, Tile, Cluster, AutoStageCount<Epilogue>,
      std::conditional_t<kIsSm100, cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>;

  static typename Kernel::Arguments make_arguments(const Nvfp4Problem& problem, const Gpu& gpu) {
    using Scales = typename MainLoop::Sm1xxBlkScaledConfig;
    using Stride = typename Kernel::StrideA;
    const auto problem_shape = cute::make_shape(problem.rows, problem.columns, problem.k, 1);
    const auto get_codes = [](const producers::Fp4Source& operand) {
      return static_cast<const Element::DataType*>(operand.codes.data);
    };
    const auto get_scales = [](const producers::Fp4Source& operand) {
      return static_cast<const Element::ScaleFactorType*>(operand.scales.rows.data);
    };
    const producers::Fp4Source& a = problem.a;
    const producers::Fp4Source& b = problem.b;
    const typename Fusion::Arguments fusion_arguments{{{1, 1}, {a.global_scale, b.global_scale}},
                                                      {},
                                                      {static_cast<const Out*>(problem.bias)},
                                                      {}};
    return {cutlass::gemm::GemmUniversalMode::kGemm,
            problem_shape,
            {get_codes(a), make_row_major_stride<Stride>(2 * std::int64_t{a.codes.stride}),
             get_codes(b), make_row_major_stride<Stride>(2 * std::int64_t{b.codes.stride}),
             get_scales(a), Scales::tile_atom_to_shape_SFA(problem_shape), get_scales(b),
             Scales::tile_atom_to_shape_SFB(problem_shape)},
            {fusion_arguments,
             nullptr,
             {},
             static_cast<Out*>(problem.out.data),
             make_row_major_stride<typename Kernel::StrideD>(problem.out.stride)},
            make_hardware_info(gpu)};
  }
};

}  // namespace bitlane::gemm::collective
