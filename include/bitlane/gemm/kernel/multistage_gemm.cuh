#pragma once

#include <cutlass/fast_math.h>
#include <cutlass/gemm_coord.h>

#include <cstdint>

#include "bitlane/gemm/thread/multistage_epilogue_op.cuh"
#include "bitlane/gemm/threadblock/epilogue/staged_epilogue.cuh"

namespace bitlane::gemm::kernel {

/// A GEMM kernel with one CTA per output tile, on one of CUTLASS's multistage main loops.
/// `OperandsType` defines the operands, and provides:
///
///   Mma, Problem, Params
///   can_implement(problem)                            Returns null, or why it is unsupported.
///   make_params(problem, epilogue_params, splits)     Builds `Params` on the host.
///   run_mainloop(params, storage, tile_coord, accum)  Accumulates one tile.
///
/// With split-K, each split writes fp32 partial sums, which `split_reduction_kernel` adds in a
/// fixed order. As a result, no CTA waits for another.
template <class OperandsType, class EpilogueOpType, class SwizzleType>
struct MultistageGemm {
  using Operands = OperandsType;
  using MultistageEpilogueOp = EpilogueOpType;
  using Swizzle = SwizzleType;
  using Mma = typename Operands::Mma;
  using Epilogue = threadblock::StagedEpilogue<Mma, MultistageEpilogueOp::kSize>;
  using PartialSums = producers::PackedVector<formats::Float32, MultistageEpilogueOp::kSize>;
  static constexpr int kThreads = Mma::WarpCount::kCount * arch::kWarpSize;

  struct Params {
    typename Operands::Params operands;
    MultistageEpilogueOp epilogue_op;
    cutlass::gemm::GemmCoord tile_counts;
    int log_swizzle;
    /// The split-K partial sums, with shape (splits * rows, columns). It is null without split-K.
    Rows partials;
  };

  union SharedStorage {
    typename Mma::SharedStorage main_loop;
    typename Epilogue::SharedStorage epilogue;
  };

  BITLANE_DEVICE static void run(const Params& params, SharedStorage& storage) {
    const cutlass::gemm::GemmCoord tile_coord = Swizzle::get_tile_offset(params.log_swizzle);
    const MultistageEpilogueOp& epilogue_op = params.epilogue_op;
    const bool is_split = params.partials.data != nullptr;
    producers::pdl_wait_and_launch_dependents();
    if (!is_split) epilogue_op.write_scale_metadata();
    if (tile_coord.m() >= params.tile_counts.m() || tile_coord.n() >= params.tile_counts.n())
      return;

    typename Mma::FragmentC accum;
    accum.clear();
    Operands::run_mainloop(params.operands, storage.main_loop, tile_coord, accum);

    // Recomputing the tile coordinate frees its registers during the main loop.
    const cutlass::gemm::GemmCoord recomputed_coord =
        Swizzle::get_tile_offset(arch::make_opaque(params.log_swizzle));
    const producers::Position tile_origin{
        static_cast<std::uint32_t>(recomputed_coord.m() * Mma::Shape::kM),
        static_cast<std::uint32_t>(recomputed_coord.n() * Mma::Shape::kN)};
    // The common cases have their own branch-free epilogue loops, so that the stores of successive
    // vectors overlap.
    const auto run_store_only_epilogue = [&](auto store) {
      Epilogue::run(
          storage.epilogue, accum, tile_origin,
          [&](producers::Position position) { return epilogue_op.contains(position); },
          [&](producers::Position position, const auto& values, bool is_in_bounds) {
            if (is_in_bounds) store(position, values);
          });
    };
    if (is_split) {
      run_store_only_epilogue([&](producers::Position position, const auto& values) {
        PartialSums::narrow(values).store(
            params.partials,
            {recomputed_coord.k() * epilogue_op.rows + position.row, position.column});
      });
    } else if (epilogue_op.is_scale_only()) {
      run_store_only_epilogue([&](producers::Position position, const auto& values) {
        epilogue_op.store_scaled(position, values);
      });
    } else {
      Epilogue::run(
          storage.epilogue, accum, tile_origin,
          [&](producers::Position position) { return epilogue_op.load(position); },
          [&](producers::Position position, const auto& values, const auto& loaded) {
            epilogue_op.store(position, values, loaded);
          });
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    multistage_gemm_kernel(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::SharedStorage*>(shared_memory));
}

inline constexpr int kReductionThreads = 128;

/// Adds the split-K partial sums and applies the epilogue, with one thread per vector of
/// `MultistageEpilogueOp::kSize` columns. `threads_per_row` is rounded up to cover whole FP8 scale
/// blocks.
template <class MultistageEpilogueOp>
__global__ void __launch_bounds__(kReductionThreads)
    split_reduction_kernel(const __grid_constant__ MultistageEpilogueOp epilogue_op,
                           const Rows partials, const int splits,
                           const cutlass::FastDivmod threads_per_row) {
  using PartialSums = producers::PackedVector<formats::Float32, MultistageEpilogueOp::kSize>;
  const auto thread_index = static_cast<int>(blockIdx.x * kReductionThreads + threadIdx.x);
  const producers::Position position{
      static_cast<std::uint32_t>(threads_per_row.div(thread_index)),
      static_cast<std::uint32_t>(threads_per_row.rem(thread_index) * MultistageEpilogueOp::kSize)};
  producers::pdl_wait_and_launch_dependents();
  epilogue_op.write_scale_metadata();
  const typename MultistageEpilogueOp::Loaded loaded = epilogue_op.load(position);
  typename MultistageEpilogueOp::AccumVector accum{};
  if (epilogue_op.contains(position)) {
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      accum.add(
          PartialSums::load(partials, {split * epilogue_op.rows + position.row, position.column})
              .widen());
    }
  }
  epilogue_op.store(position, accum, loaded);
}

}  // namespace bitlane::gemm::kernel
