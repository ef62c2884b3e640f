// This file is compiled once for each combination of BITLANE_BACKEND and BITLANE_SHARD.
#include "bitlane/gemm/device/grouped_gemm.cuh"
#include "bitlane/gemm/kernel/default_grouped_gemm.cuh"
#include "gemm/blockwise/variants.h"
#include "gemm/cutlass_arch.cuh"
#include "gemm/shards.h"
#include "runtime/element_types.h"

namespace bitlane::gemm {
namespace {

using ArchTag = ArchTagFor<kShardBackend>;

template <int VariantIndex, EpilogueKind Epilogue, class ElementOut,
          template <int> class Grouping = threadblock::GroupByRanges>
void launch_variant(const Plan& plan, const LaunchContext& launch_context) {
  using Kernel = typename kernel::DefaultBlockwiseGemm<
      ArchTag, cutlass::float_e4m3_t, Epilogue, ElementOut, Grouping,
      BlockwiseVariants::kAll[VariantIndex].tile_config>::Kernel;
  device::GroupedGemm<Kernel>()(
      {plan.problem, launch_context.kernel_config.launch_config, launch_context.gpu},
      launch_context.stream);
}

}  // namespace

template <>
void launch_from_shard<BlockwiseVariants, kShardBackend, BITLANE_SHARD>(
    const Plan& plan, const LaunchContext& launch_context) {
  with_variant<BlockwiseVariants>(
      plan, launch_context, [&]<int VariantIndex, EpilogueKind Epilogue> {
        if constexpr (Epilogue != EpilogueKind::kBiasOnly) {
          launch_variant<VariantIndex, Epilogue, formats::E4M3>(plan, launch_context);
        } else if (plan.problem.groups.kind == GroupedLayout::kContiguous) {
          launch_variant<VariantIndex, Epilogue, formats::BFloat16, threadblock::GroupByIndices>(
              plan, launch_context);
        } else {
          with_16_bit_type(plan.element, [&]<class ElementOut>(ElementOut) {
            launch_variant<VariantIndex, Epilogue, ElementOut>(plan, launch_context);
          });
        }
      });
}

}  // namespace bitlane::gemm
