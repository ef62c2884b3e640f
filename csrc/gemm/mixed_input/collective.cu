// This file is compiled once for each CUTLASS value of BITLANE_BACKEND.
#include "bitlane/gemm/cutlass/default_nvfp4.cuh"
#include "gemm/cutlass_arch.cuh"
#include "gemm/mixed_input/variants.h"
#include "runtime/element_types.h"

namespace bitlane::gemm {
namespace {

constexpr Backend kBackend = Backend::BITLANE_BACKEND;

template <class ElementOut>
using GemmTraits = collective::DefaultNvfp4<ArchTagFor<kBackend>, ElementOut,
                                            MixedInputVariants::kTable.get_tile_config(kBackend)>;

}  // namespace

template <>
void launch_nvfp4_collective<kBackend>(const Nvfp4Problem& problem, DType element, const Gpu& gpu,
                                       Stream stream) {
  with_16_bit_type(element, [&]<class ElementOut>(ElementOut) {
    using Kernel = typename GemmTraits<ElementOut>::Kernel;
    const auto arguments = GemmTraits<ElementOut>::make_arguments(problem, gpu);
    require<Error>(Kernel::get_workspace_size(arguments) == 0,
                   "this CUTLASS's NVFP4 GEMM needs a workspace");
    collective::launch<Kernel>(arguments, nullptr, stream);
  });
}

}  // namespace bitlane::gemm
