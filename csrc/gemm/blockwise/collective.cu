// This file is compiled once for each CUTLASS value of BITLANE_BACKEND.
#include "bitlane/gemm/cutlass/default_blockwise.cuh"
#include "bitlane/gemm/cutlass/grouped_blockwise.cuh"
#include "gemm/blockwise/variants.h"
#include "gemm/cutlass_arch.cuh"
#include "runtime/element_types.h"

namespace bitlane::gemm {
namespace {

constexpr Backend kBackend = Backend::BITLANE_BACKEND;
constexpr TileConfig kTileConfig = BlockwiseVariants::kTable.get_tile_config(kBackend);

template <class ElementOut>
using Adapter = collective::GroupedBlockwise<
    collective::DefaultBlockwise<ArchTagFor<kBackend>, ElementOut, kTileConfig>>;

}  // namespace

template <>
void reserve_blockwise_collective<kBackend>(const Plan& plan, const Gpu& gpu, Arena& arena) {
  with_16_bit_type(plan.element, [&]<class ElementOut>(ElementOut) {
    [[maybe_unused]] const Adapter<ElementOut> adapter(plan.problem, gpu, arena);
  });
}

template <>
const int* launch_blockwise_collective<kBackend>(const Plan& plan, const Gpu& gpu, Arena& arena,
                                                 Stream stream) {
  const int* is_done = nullptr;
  with_16_bit_type(plan.element, [&]<class ElementOut>(ElementOut) {
    is_done = Adapter<ElementOut>(plan.problem, gpu, arena).run(stream);
  });
  return is_done;
}

}  // namespace bitlane::gemm
