#pragma once

#include <cutlass/fast_math.h>

#include "bitlane/arch/launch.cuh"
#include "bitlane/moe/sorting.cuh"
#include "bitlane/moe/token_chunk.cuh"

namespace bitlane::moe_layer {

template <int SortWarps>
inline constexpr int kDispatchThreads = (SortWarps == 1 ? 4 : SortWarps) * arch::kWarpSize;

/// The number of experts whose rows one CTA sorts, with `SortWarps` warps per expert.
template <int SortWarps>
inline constexpr int kExpertsPerCta = kDispatchThreads<SortWarps> / arch::kWarpSize / SortWarps;

#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1100
inline constexpr int kResidentThreads = 1536;
#else
inline constexpr int kResidentThreads = 2048;
#endif

/// Prepares, in one launch, all inputs of a GEMM that gathers its rows. The first `sort_blocks`
/// CTAs sort the expanded rows by expert, while the remaining CTAs, if any, quantize the tokens.
template <int SortWarps, class Id>
__global__ void __launch_bounds__(kDispatchThreads<SortWarps>,
                                  kResidentThreads / kDispatchThreads<SortWarps>)
    dispatch_kernel(const __grid_constant__ SortParams params, const cutlass::FastDivmod top_k,
                    const __grid_constant__ TokenChunk::Params tokens, const int sort_blocks) {
  // The next kernel's prologue takes longer than this whole kernel, so launch it immediately.
  arch::pdl_launch_dependents();
  const auto block = static_cast<int>(blockIdx.x);
  if (block < sort_blocks) {
    const int expert = block * kExpertsPerCta<SortWarps> + arch::warp_index() / SortWarps;
    arch::pdl_wait();
    if (expert <= params.experts) ExpertSort<SortWarps, Id>({params, top_k}, expert).run();
  } else {
    TokenChunk chunk(tokens, (block - sort_blocks) * kDispatchThreads<SortWarps> + threadIdx.x);
    arch::pdl_wait();
    chunk.quantize();
    chunk.store(chunk.token());
  }
}

}  // namespace bitlane::moe_layer
