#pragma once

#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/conv/kernel/default_conv3d_fprop.h>
#include <cutlass/epilogue/thread/linear_combination.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "bitlane/conv/problem.h"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/kernel/multistage_parts.cuh"

namespace bitlane::conv::kernel {

/// The operands of a forward convolution as an implicit GEMM: M spans the output positions, N the
/// filters, and K the filter taps and the input channels.
template <class MainLoop, int Rank>
struct ImplicitOperands {
  using Mma = MainLoop;
  using Problem = conv::Problem;
  using Element = typename Mma::IteratorA::Element;
  using ProblemSize = std::conditional_t<Rank == 2, cutlass::conv::Conv2dProblemSize,
                                         cutlass::conv::Conv3dProblemSize>;

  struct Params {
    ProblemSize problem_size;
    typename Mma::IteratorA::Params x_iterator_params;
    typename Mma::IteratorB::Params filter_iterator_params;
    const Element* x;
    const Element* filters;
    int k_tile_count;
  };

  static const char* can_implement(const Problem& problem) {
    if (problem.channels * sizeof(Element) % 16 != 0) {
      return "the optimized iterators need channels in multiples of 128 bits";
    }
    const auto get_address = [](void* data) { return reinterpret_cast<std::uintptr_t>(data); };
    if ((get_address(problem.x) | get_address(problem.filters)) % 16 != 0) {
      return "an operand is not aligned to 128 bits";
    }
    const auto exceeds_max_extent = [](const Axis& axis) { return axis.kernel > kMaxKernelExtent; };
    return std::ranges::any_of(problem.axes, exceeds_max_extent)
               ? "each kernel size must be at most 31"
               : nullptr;
  }

  static Params make_params(const Problem& problem,
                            const gemm::MultistageEpilogueParams& /*epilogue_params*/, int splits) {
    require(splits == 1, "a convolution cannot split K, got ", splits, " splits");
    using Layout = typename Mma::IteratorA::Layout;
    const ProblemSize problem_size = make_problem_size(problem);
    const auto& [time, height, width] = problem.axes;
    return {.problem_size = problem_size,
            .x_iterator_params = Mma::IteratorA::getParams(
                problem_size, Layout::packed(problem_size.activation_extent())),
            .filter_iterator_params = {problem_size, Layout::packed(problem_size.filter_extent())},
            .x = static_cast<const Element*>(problem.x),
            .filters = static_cast<const Element*>(problem.filters),
            .k_tile_count = time.kernel * height.kernel * width.kernel *
                            ceil_div(problem.channels, Mma::Shape::kK)};
  }

  BITLANE_DEVICE static void run_mainloop(const Params& params,
                                          typename Mma::SharedStorage& storage,
                                          cutlass::gemm::GemmCoord tile_coord,
                                          typename Mma::FragmentC& accum) {
    const typename Mma::IteratorA x(params.x_iterator_params, params.problem_size, params.x,
                                    threadIdx.x, {tile_coord.m() * Mma::Shape::kM, 0});
    const typename Mma::IteratorB filters(params.filter_iterator_params, params.problem_size,
                                          params.filters, threadIdx.x,
                                          {0, tile_coord.n() * Mma::Shape::kN});
    Mma mma(storage, threadIdx.x, arch::warp_index(), arch::lane_index());
    mma(params.k_tile_count, accum, x, filters, accum);
  }

 private:
  static ProblemSize make_problem_size(const Problem& problem) {
    constexpr auto kMode = cutlass::conv::Mode::kCrossCorrelation;
    const auto& [t, h, w] = problem.axes;
    if constexpr (Rank == 2) {
      return {problem.batch,
              h.input,
              w.input,
              problem.channels,
              problem.filter_count,
              h.kernel,
              w.kernel,
              h.output,
              w.output,
              h.front_padding,
              w.front_padding,
              h.stride,
              w.stride,
              h.dilation,
              w.dilation,
              kMode};
    } else {
      return {problem.batch,    t.input,
              h.input,          w.input,
              problem.channels, problem.filter_count,
              t.kernel,         h.kernel,
              w.kernel,         t.output,
              h.output,         w.output,
              t.front_padding,  h.front_padding,
              w.front_padding,  t.stride,
              h.stride,         w.stride,
              t.dilation,       h.dilation,
              w.dilation,       kMode};
    }
  }
};

/// Assembles the convolution kernel for `Rank` spatial dimensions around the main loop of CUTLASS's
/// fprop kernel.
template <class ArchTag, class Element, int Rank, gemm::MultistageTileConfig Config>
struct DefaultConvFprop {
  using Traits = gemm::kernel::MultistageTraits<Element, Config>;
  using CutlassElement = typename Traits::CutlassElement;
  using Layout =
      std::conditional_t<Rank == 2, cutlass::layout::TensorNHWC, cutlass::layout::TensorNDHWC>;

  /// CUTLASS's kernel factories require an epilogue type, although only their main loop is used.
  using UnusedEpilogueOp =
      cutlass::epilogue::thread::LinearCombination<CutlassElement, Traits::kAlignment, float,
                                                   float>;

  using Factory = std::conditional_t<
      Rank == 2,
      cutlass::conv::kernel::DefaultConv2dFprop<
          CutlassElement, Layout, CutlassElement, Layout, CutlassElement, Layout, float,
          cutlass::arch::OpClassTensorOp, ArchTag, typename Traits::ThreadblockShape,
          typename Traits::WarpShape, typename Traits::InstructionShape, UnusedEpilogueOp,
          typename Traits::Swizzle, Config.stages, cutlass::arch::OpMultiplyAdd>,
      cutlass::conv::kernel::DefaultConv3dFprop<
          CutlassElement, Layout, CutlassElement, Layout, CutlassElement, Layout, float,
          cutlass::arch::OpClassTensorOp, ArchTag, typename Traits::ThreadblockShape,
          typename Traits::WarpShape, typename Traits::InstructionShape, UnusedEpilogueOp,
          typename Traits::Swizzle, Config.stages, cutlass::arch::OpMultiplyAdd>>;

  using Kernel =
      typename Traits::template GemmKernel<ImplicitOperands<typename Factory::Mma, Rank>>;
  static_assert(sizeof(typename Kernel::SharedStorage) == Config.shared_bytes());
};

}  // namespace bitlane::conv::kernel
