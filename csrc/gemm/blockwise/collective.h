// The adapter to CUTLASS's grouped blockwise GEMM. The templates are compiled once for each
// `KernelBackend`.
#pragma once

#include "bitlane/core/arena.h"
#include "gemm/heuristics/heuristics.h"

namespace bitlane::gemm {

const char* get_blockwise_collective_unsupported_reason(const Plan& plan);

/// Makes the same allocations from `arena` as `launch_blockwise_collective`, without launching.
template <Backend KernelBackend>
void reserve_blockwise_collective(const Plan& plan, const Gpu& gpu, Arena& arena);

/// Returns null if CUTLASS always computes the result. Otherwise, returns the `Problem::is_done`
/// flag for the fallback kernel that the caller must launch next.
template <Backend KernelBackend>
const int* launch_blockwise_collective(const Plan& plan, const Gpu& gpu, Arena& arena,
                                       Stream stream);

}  // namespace bitlane::gemm
