#include "bitlane/gemm/device/multistage_gemm.cuh"
#include "bitlane/gemm/kernel/default_gemm.cuh"
#include "gemm/dense/launch.h"
#include "gemm/dense/variants.h"
#include "runtime/element_types.h"
#include "runtime/with_constant.h"

namespace bitlane::gemm {
namespace {

template <int VariantIndex, class Element>
using VariantKernel =
    typename kernel::DefaultGemm<cutlass::arch::Sm80, Element,
                                 kDenseVariants[VariantIndex].tile_config>::Kernel;

}  // namespace

void launch(const DensePlan& plan, MultistageKernelConfig kernel_config, void* workspace,
            const Gpu& gpu, Stream stream) {
  with_constant<kDenseVariants.size()>(
      kernel_config.variant, [&]<int VariantIndex>(std::integral_constant<int, VariantIndex>) {
        with_float_type(plan.element, [&]<class Element>(Element) {
          device::MultistageGemm<VariantKernel<VariantIndex, Element>>()(
              {plan.operands, plan.epilogue_params, gpu, kernel_config.splits}, workspace, stream);
        });
      });
}

}  // namespace bitlane::gemm
