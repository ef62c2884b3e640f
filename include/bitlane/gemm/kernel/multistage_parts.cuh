#pragma once

#include <cutlass/arch/arch.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>
#include <cutlass/gemm_coord.h>

#include "bitlane/formats/cutlass_types.cuh"
#include "bitlane/gemm/kernel/multistage_gemm.cuh"

namespace bitlane::gemm::kernel {

/// Maps `Element` and `Config` to CUTLASS's element type, tile shapes and threadblock swizzle. fp32
/// operands are multiplied as TF32.
template <class Element, MultistageTileConfig Config>
struct MultistageTraits {
  using CutlassElement = formats::CutlassType<Element>;
  static constexpr int kAlignment = 16 / sizeof(Element);
  static constexpr int kTileK = Config.tile_k_bytes / sizeof(Element);

  using ThreadblockShape = cutlass::gemm::GemmShape<Config.m, Config.n, kTileK>;
  using WarpShape = cutlass::gemm::GemmShape<Config.warp_rows, Config.warp_columns, kTileK>;
  using InstructionShape = cutlass::gemm::GemmShape<16, 8, 2 * kAlignment>;
  using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<Config.swizzle>;

  template <class Operands>
  using GemmKernel =
      MultistageGemm<Operands, thread::MultistageEpilogueOp<Element, Config.quantizes>, Swizzle>;
};

}  // namespace bitlane::gemm::kernel
