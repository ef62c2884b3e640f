#pragma once

#include <algorithm>

#include "bitlane/gemm/cutlass/group_tables.cuh"
#include "bitlane/gemm/cutlass/set_up_kernel.cuh"

namespace bitlane::gemm::collective {

/// Runs a `Problem` on CUTLASS's grouped GEMM, for the `GemmTraits` of any architecture. N and K
/// must be multiples of 128, each group's scales must be contiguous and row-major, and the epilogue
/// must have no fused operations.
template <class GemmTraits>
class GroupedBlockwise {
 public:
  GroupedBlockwise(const Problem& problem, const Gpu& gpu, Arena& arena)
      : problem_(problem),
        gpu_(gpu),
        tables_(arena, problem.shape.groups),
        row_ranges_{arena.allocate<int>(problem.shape.groups),
                    arena.allocate<int>(problem.shape.groups), arena.allocate<int>(1)},
        workspace_(
            arena.allocate(GemmTraits::Kernel::get_workspace_size(tables_.make_arguments(gpu)))) {}

  /// Launches the setup kernel and the GEMM. For `GroupedLayout::kContiguous`, returns a device
  /// flag that is nonzero if CUTLASS computed the whole GEMM. For the other layouts it always does,
  /// and the result is null.
  const int* run(cudaStream_t stream) const {
    const GroupedLayout kind = problem_.groups.kind;
    const bool has_ungrouped_rows =
        kind == GroupedLayout::kContiguous || kind == GroupedLayout::kOffsets;
    const int fill_blocks =
        std::min(ceil_div(problem_.shape.m, kSetupThreads / arch::kWarpSize), gpu_.sm_count);
    arch::launch(set_up_kernel<GroupTables<GemmTraits>>,
                 {dim3(1 + (has_ungrouped_rows ? fill_blocks : 0)), dim3(kSetupThreads)},
                 gpu_.architecture, stream, problem_, tables_, row_ranges_);
    launch<typename GemmTraits::Kernel>(tables_.make_arguments(gpu_), workspace_, stream);
    return kind == GroupedLayout::kContiguous ? row_ranges_.are_contiguous : nullptr;
  }

 private:
  const Problem& problem_;
  const Gpu& gpu_;
  GroupTables<GemmTraits> tables_;
  GroupRowRanges row_ranges_;
  void* workspace_;
};

}  // namespace bitlane::gemm::collective
