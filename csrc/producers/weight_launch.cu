#include "bitlane/producers/block_kernel.cuh"
#include "bitlane/producers/repack_kernel.cuh"
#include "producers/variants.h"

namespace bitlane::producers {

void launch(const WeightPlan& plan, const Gpu& gpu, Stream stream) {
  plan.to_params([&]<class Source, class Sink>(const BlockParams<Source, Sink>& params) {
    arch::launch(block_kernel<Source, Sink>,
                 {dim3(params.count_blocks()), dim3(kBlockKernelThreads)}, gpu.architecture, stream,
                 params);
  });
}

void launch(const RepackParams& params, const Gpu& gpu, Stream stream) {
  const dim3 grid(ceil_div(params.count_weight_tiles(), kRepackTiles));
  arch::launch(repack_kernel, {grid, dim3(RepackParams::kWeightTileUnits * kRepackTiles)},
               gpu.architecture, stream, params);
}

}  // namespace bitlane::producers
