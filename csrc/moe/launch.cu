#include "bitlane/moe/combine_kernel.cuh"
#include "bitlane/moe/dispatch_kernel.cuh"
#include "bitlane/moe/route_kernel.cuh"
#include "bitlane/moe/scatter_kernel.cuh"
#include "moe/launch.h"
#include "moe/variants.h"
#include "runtime/element_types.h"
#include "runtime/with_constant.h"

namespace bitlane::moe_layer {

void launch_route(const RouteParams& params, DType element, const Gpu& gpu, Stream stream) {
  const arch::LaunchShape shape{dim3(ceil_div(params.tokens, kRouteWarps)),
                                dim3(kRouteWarps * arch::kWarpSize)};
  const int lane_experts = ceil_div(params.experts, arch::kWarpSize);
  with_float_type(element, [&]<class Element>(Element) {
    auto* kernel = route_kernel<Element, kMaxRoutedExperts / arch::kWarpSize>;
    if (lane_experts <= 12) kernel = route_kernel<Element, 12>;
    if (lane_experts <= 4) kernel = route_kernel<Element, 4>;
    arch::launch(kernel, shape, gpu.architecture, stream, params);
  });
}

void launch_dispatch(const SortParams& params, const QuantizeParams& tokens, int variant,
                     const Gpu& gpu, Stream stream) {
  with_constant<kVariants.size()>(variant, [&](auto variant_index) {
    constexpr int kWarps = kVariants[variant_index].sort_warps;
    const TokenChunk::Params chunks(tokens);
    const int sort_blocks = ceil_div(params.experts + 1, kExpertsPerCta<kWarps>);
    const dim3 grid(sort_blocks + chunks.get_cta_count(kDispatchThreads<kWarps>));
    arch::launch(params.has_int64_ids ? dispatch_kernel<kWarps, std::int64_t>
                                      : dispatch_kernel<kWarps, std::int32_t>,
                 {grid, dim3(kDispatchThreads<kWarps>)}, gpu.architecture, stream, params,
                 cutlass::FastDivmod(params.top_k), chunks, sort_blocks);
  });
}

void launch_scatter(const QuantizeParams& tokens, const SortParams& sort_params, const Gpu& gpu,
                    Stream stream) {
  const TokenChunk::Params chunks(tokens);
  constexpr int kThreads = 128;
  const std::int32_t* rows = sort_params.routing.rows;
  arch::launch(scatter_kernel<kThreads>, {dim3(chunks.get_cta_count(kThreads)), dim3(kThreads)},
               gpu.architecture, stream, chunks, rows, sort_params.top_k);
}

void launch_combine(const CombineParams& params, DType element, const Gpu& gpu, Stream stream) {
  const cutlass::FastDivmod row_threads(ceil_div(params.width, kLineColumns) * kLineLanes);
  const dim3 grid(ceil_div(params.tokens * row_threads.divisor, kCombineThreads));
  with_16_bit_type(element, [&]<class Element>(Element) {
    arch::launch(combine_kernel<Element>, {grid, dim3(kCombineThreads)}, gpu.architecture, stream,
                 params, row_threads);
  });
}

}  // namespace bitlane::moe_layer
