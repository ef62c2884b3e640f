#pragma once

#include <cutlass/arch/arch.h>

#include <type_traits>

#include "gemm/heuristics/heuristics.h"

namespace bitlane::gemm {

/// Maps a backend to CUTLASS's architecture tag.
template <Backend KernelBackend>
using ArchTagFor = std::conditional_t<
    KernelBackend == Backend::kSm80, cutlass::arch::Sm80,
    std::conditional_t<KernelBackend == Backend::kCutlass100, cutlass::arch::Sm100,
                       std::conditional_t<KernelBackend == Backend::kCutlass120,
                                          cutlass::arch::Sm120, cutlass::arch::Sm90>>>;

}  // namespace bitlane::gemm
