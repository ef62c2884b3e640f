// The adapter to CUTLASS's NVFP4 GEMM. CUTLASS cannot read the repacked layout, so each call copies
// the weight into CUTLASS's layout.
#pragma once

#include <functional>

#include "gemm/heuristics/heuristics.h"

namespace bitlane::gemm {

const char* get_nvfp4_collective_unsupported_reason(const Plan& plan);

/// Splits each weight matrix along N into chunks that fit in `max_bytes` of workspace. Copies one
/// chunk at a time, on `plan.device`, and passes its subproblem to `callback`.
void for_each_nvfp4_subproblem(const Plan& plan, const WorkspaceAllocator& workspace_allocator,
                               std::size_t max_bytes, Stream stream,
                               const std::function<void(const Nvfp4Problem&)>& callback);

/// This template is compiled once for each `KernelBackend`.
template <Backend KernelBackend>
void launch_nvfp4_collective(const Nvfp4Problem& problem, DType element, const Gpu& gpu,
                             Stream stream);

}  // namespace bitlane::gemm
