#include "bitlane/conv/kernel/default_conv_fprop.cuh"
#include "bitlane/gemm/device/multistage_gemm.cuh"
#include "conv/plan.h"
#include "conv/variants.h"
#include "runtime/element_types.h"
#include "runtime/with_constant.h"

namespace bitlane::conv {
namespace {

template <int VariantIndex, class Element, int Rank>
void launch_variant(const Plan& plan, const Gpu& gpu, Stream stream) {
  using Kernel = typename kernel::DefaultConvFprop<cutlass::arch::Sm80, Element, Rank,
                                                   kVariants[VariantIndex].tile_config>::Kernel;
  gemm::device::MultistageGemm<Kernel>()({plan.problem, plan.epilogue_params, gpu}, nullptr,
                                         stream);
}

}  // namespace

void launch(const Plan& plan, int variant, const Gpu& gpu, Stream stream) {
  with_constant<kVariants.size()>(
      variant, [&]<int VariantIndex>(std::integral_constant<int, VariantIndex>) {
        with_16_bit_type(plan.element, [&]<class Element>(Element) {
          (plan.rank == 2 ? launch_variant<VariantIndex, Element, 2>
                          : launch_variant<VariantIndex, Element, 3>)(plan, gpu, stream);
        });
      });
}

}  // namespace bitlane::conv
