#pragma once

#include "bitlane/core/gpu.h"
#include "bitlane/core/tensor.h"
#include "bitlane/moe/params.h"

namespace bitlane::moe_layer {

void launch_route(const RouteParams& params, DType element, const Gpu& gpu, Stream stream);
/// Sorts the expanded rows and quantizes `tokens`. If `tokens.tokens` is 0, it only sorts.
void launch_dispatch(const SortParams& params, const QuantizeParams& tokens, int variant,
                     const Gpu& gpu, Stream stream);
/// Quantizes `tokens` into the sorted rows that `launch_dispatch` wrote to `sort_params.routing`.
void launch_scatter(const QuantizeParams& tokens, const SortParams& sort_params, const Gpu& gpu,
                    Stream stream);
void launch_combine(const CombineParams& params, DType element, const Gpu& gpu, Stream stream);

}  // namespace bitlane::moe_layer
