#pragma once

#include <cstdint>

#include "bitlane/arch/launch.cuh"
#include "producers/variants.h"

namespace bitlane::producers {

/// Calls `callback(params, variant_index)`, where `variant_index` is the selected variant's index
/// in `kVariants`, as a compile-time constant.
template <class Plan, class Callback>
void with_params(const Plan& plan, const ProducerLaunchContext& launch_context, Callback callback) {
  plan.to_params([&](const auto& params) {
    with_constant<kVariants.size()>(launch_context.variant,
                                    [&](auto variant_index) { callback(params, variant_index); });
  });
}

/// Launches `kernel` with extra CTAs for the output's metadata writes. The kernel's last argument
/// is the CTA count without them.
template <class Kernel, class Params, class... Others>
void launch_with_metadata_blocks(Kernel kernel, arch::LaunchShape shape,
                                 const ProducerLaunchContext& launch_context, const Params& params,
                                 const Others&... others) {
  const std::uint32_t compute_block_count = shape.grid.x;
  shape.grid.x += ceil_div(params.output.get_metadata_write_count(),
                           shape.block.x * shape.block.y * shape.block.z);
  arch::launch(kernel, shape, launch_context.gpu.architecture, launch_context.stream, params,
               others..., compute_block_count);
}

}  // namespace bitlane::producers
