#pragma once

#include <cutlass/gemm/threadblock/default_mma.h>

#include <cstdint>

#include "bitlane/core/integers.h"
#include "bitlane/gemm/kernel/multistage_parts.cuh"

namespace bitlane::gemm::kernel {

/// The operands of a dense GEMM: two K-major matrices.
template <class MainLoop>
struct MatrixOperands {
  using Mma = MainLoop;
  using Problem = DenseOperands;
  using Element = typename Mma::IteratorA::Element;

  struct Params {
    typename Mma::IteratorA::Params a_iterator_params;
    typename Mma::IteratorB::Params b_iterator_params;
    Element* a;
    Element* b;
    cutlass::gemm::GemmCoord problem_size;
    int split_k_size;
  };

  static const char* can_implement(const Problem& problem) {
    const auto is_misaligned = [](const Rows& rows) {
      return (reinterpret_cast<std::uintptr_t>(rows.data) | rows.stride * sizeof(Element)) % 16 !=
             0;
    };
    if (problem.k * sizeof(Element) % 16 != 0) return "K is not a multiple of 128 bits";
    if (is_misaligned(problem.a) || is_misaligned(problem.b))
      return "a row is not aligned to 128 bits";
    return nullptr;
  }

  static Params make_params(const Problem& problem, const MultistageEpilogueParams& epilogue_params,
                            int splits) {
    return {.a_iterator_params = typename Mma::IteratorA::Layout(problem.a.stride),
            .b_iterator_params = typename Mma::IteratorB::Layout(problem.b.stride),
            .a = static_cast<Element*>(problem.a.data),
            .b = static_cast<Element*>(problem.b.data),
            .problem_size = {epilogue_params.rows, epilogue_params.columns, problem.k},
            .split_k_size = round_up(ceil_div(problem.k, splits), Mma::Shape::kK)};
  }

  BITLANE_DEVICE static void run_mainloop(const Params& params,
                                          typename Mma::SharedStorage& storage,
                                          cutlass::gemm::GemmCoord tile_coord,
                                          typename Mma::FragmentC& accum) {
    const int k_begin = tile_coord.k() * params.split_k_size;
    const int k_end = min(k_begin + params.split_k_size, params.problem_size.k());
    if (k_begin >= k_end) return;
    const typename Mma::IteratorA a(params.a_iterator_params, params.a,
                                    {params.problem_size.m(), k_end}, threadIdx.x,
                                    {tile_coord.m() * Mma::Shape::kM, k_begin});
    const typename Mma::IteratorB b(params.b_iterator_params, params.b,
                                    {k_end, params.problem_size.n()}, threadIdx.x,
                                    {k_begin, tile_coord.n() * Mma::Shape::kN});
    Mma mma(storage, threadIdx.x, arch::warp_index(), arch::lane_index());
    mma(ceil_div(k_end - k_begin, Mma::Shape::kK), accum, a, b, accum);
  }
};

/// Assembles the dense GEMM kernel around CUTLASS's multistage main loop.
template <class ArchTag, class Element, MultistageTileConfig Config>
struct DefaultGemm {
  using Traits = MultistageTraits<Element, Config>;
  using CutlassElement = typename Traits::CutlassElement;
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      CutlassElement, cutlass::layout::RowMajor, Traits::kAlignment, CutlassElement,
      cutlass::layout::ColumnMajor, Traits::kAlignment, float, cutlass::layout::RowMajor,
      cutlass::arch::OpClassTensorOp, ArchTag, typename Traits::ThreadblockShape,
      typename Traits::WarpShape, typename Traits::InstructionShape, Config.stages,
      cutlass::arch::OpMultiplyAdd>::ThreadblockMma;
  using Kernel = typename Traits::template GemmKernel<MatrixOperands<Mma>>;
  static_assert(sizeof(typename Kernel::SharedStorage) == Config.shared_bytes());
};

}  // namespace bitlane::gemm::kernel
