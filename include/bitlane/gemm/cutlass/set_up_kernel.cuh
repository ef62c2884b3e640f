// The setup kernel of CUTLASS's grouped GEMM. CTA 0 converts group offsets, counts or indices into
// `GroupTables`. The other CTAs fill the output rows that belong to no group, which CUTLASS does
// not write.
#pragma once

#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/group_table.cuh"

namespace bitlane::gemm::collective {

inline constexpr int kSetupThreads = 1024;

/// The workspace that converts per-row group indices into one row range per group.
struct GroupRowRanges {
  int* first_rows;  ///< The first row of each group.
  int* end_rows;
  /// Nonzero if the rows of every group are contiguous. Otherwise CUTLASS receives only empty
  /// groups.
  int* are_contiguous;
};

template <class Tables>
BITLANE_DEVICE void fill_tables_from_indices(const Problem& problem, const Tables& tables,
                                             const GroupRowRanges& row_ranges) {
  constexpr int kUnset = -1;
  const int group_count = problem.shape.groups;
  const int row_count = problem.shape.m;
  const std::int32_t* indices = problem.groups.entries;
  for (int group = threadIdx.x; group < group_count; group += kSetupThreads) {
    row_ranges.first_rows[group] = kUnset;
  }
  __syncthreads();
  bool is_fragmented = false;
#pragma unroll 4
  for (int row = threadIdx.x; row < row_count; row += kSetupThreads) {
    const int group = indices[row];
    const int previous_group = row > 0 ? indices[row - 1] : kUnset;
    const int next_group = row + 1 < row_count ? indices[row + 1] : kUnset;
    if (group < 0 || group >= group_count) continue;
    if (group != previous_group)
      is_fragmented |= atomicExch(row_ranges.first_rows + group, row) != kUnset;
    if (group != next_group) row_ranges.end_rows[group] = row + 1;
  }
  is_fragmented = __syncthreads_or(is_fragmented) != 0;
  if (threadIdx.x == 0) *row_ranges.are_contiguous = is_fragmented ? 0 : 1;
  for (int group = threadIdx.x; group < group_count; group += kSetupThreads) {
    const int first_row = row_ranges.first_rows[group];
    const bool is_empty = is_fragmented || first_row == kUnset;
    tables.set_group(problem, group, max(first_row, 0),
                     is_empty ? 0 : row_ranges.end_rows[group] - first_row);
  }
}

/// Writes `tables` for every layout except `kContiguous`. One warp must call it.
template <class Tables>
BITLANE_DEVICE void fill_tables_from_ranges(const Problem& problem, const Tables& tables) {
  for (threadblock::RangeWindow ranges(problem.shape, problem.groups); ranges.advance();) {
    const int group = ranges.first_group() + arch::lane_index();
    if (group >= problem.shape.groups) continue;
    tables.set_group(problem, group, ranges.begin_row(), ranges.end_row() - ranges.begin_row());
  }
}

/// Fills the output rows that have no group with zeros, or with NaN if their index is invalid. Each
/// warp writes one row at a time.
BITLANE_DEVICE void fill_rows_without_group(const Problem& problem) {
  constexpr int kWarps = kSetupThreads / arch::kWarpSize;
  constexpr std::uint32_t kNanPair = 0x7FFF7FFF;  // Two NaNs, in both fp16 and bf16.
  const Shape& shape = problem.shape;
  const bool has_row_indices = problem.groups.kind == GroupedLayout::kContiguous;
  int row = static_cast<int>(blockIdx.x - 1) * kWarps + arch::warp_index();
  if (!has_row_indices) {
    threadblock::RangeWindow ranges(shape, problem.groups);
    while (ranges.advance()) {
    }
    row += arch::shuffle_index(ranges.begin_row(), shape.groups % arch::kWarpSize);
  }
  for (; row < shape.m; row += static_cast<int>(gridDim.x - 1) * kWarps) {
    const int group = has_row_indices
                          ? threadblock::decode_group_index(problem.groups.entries[row], shape)
                          : threadblock::kZeroRow;
    if (group >= 0) continue;
    const std::uint32_t fill_pair = group == threadblock::kZeroRow ? 0 : kNanPair;
    auto* vectors =
        reinterpret_cast<uint4*>(problem.epilogue_params.output.data.at<std::uint16_t>(row, 0));
    for (int vector_index = arch::lane_index(); vector_index < shape.n * shape.parts / 8;
         vector_index += arch::kWarpSize) {
      vectors[vector_index] = {fill_pair, fill_pair, fill_pair, fill_pair};
    }
  }
}

template <class Tables>
__global__ void __launch_bounds__(kSetupThreads)
    set_up_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Tables tables,
                  const GroupRowRanges row_ranges) {
  arch::pdl_wait();
  if (blockIdx.x > 0) {
    fill_rows_without_group(problem);
  } else if (problem.groups.kind == GroupedLayout::kContiguous) {
    fill_tables_from_indices(problem, tables, row_ranges);
  } else if (arch::warp_index() == 0) {
    fill_tables_from_ranges(problem, tables);
  }
}

}  // namespace bitlane::gemm::collective
