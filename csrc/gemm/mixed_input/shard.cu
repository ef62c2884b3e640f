// This file is compiled once for each combination of BITLANE_BACKEND and BITLANE_SHARD.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // Enables tile M of 48, 80, 160 and 224.

#include "bitlane/gemm/device/grouped_gemm.cuh"
#include "bitlane/gemm/kernel/default_grouped_gemm.cuh"
#include "gemm/cutlass_arch.cuh"
#include "gemm/mixed_input/variants.h"
#include "gemm/shards.h"
#include "runtime/element_types.h"

namespace bitlane::gemm {
namespace {

using ArchTag = ArchTagFor<kShardBackend>;

template <int VariantIndex, EpilogueKind Epilogue, class Element>
void launch_variant(const Plan& plan, const LaunchContext& launch_context) {
  const auto launch_with_format = [&]<class ElementFormat>(ElementFormat) {
    using Kernel = typename kernel::DefaultMixedInputGemm<
        ArchTag, Element, ElementFormat, Epilogue, threadblock::GroupByRanges,
        MixedInputVariants::kAll[VariantIndex].tile_config>::Kernel;
    device::GroupedGemm<Kernel>()(
        {plan.problem, launch_context.kernel_config.launch_config, launch_context.gpu},
        launch_context.stream);
  };
  plan.problem.mixed_input.is_e0m3 ? launch_with_format(formats::E0M3{})
                                   : launch_with_format(formats::E2M1{});
}

}  // namespace

template <>
void launch_from_shard<MixedInputVariants, kShardBackend, BITLANE_SHARD>(
    const Plan& plan, const LaunchContext& launch_context) {
  with_variant<MixedInputVariants>(
      plan, launch_context, [&]<int VariantIndex, EpilogueKind Epilogue> {
        with_16_bit_type(plan.element, [&]<class Element>(Element) {
          launch_variant<VariantIndex, Epilogue, Element>(plan, launch_context);
        });
      });
}

}  // namespace bitlane::gemm
