#include <algorithm>
#include <bit>

#include "bitlane/producers/channel_kernel.cuh"
#include "producers/launch.cuh"

namespace bitlane::producers {
namespace {

/// Returns a CTA shape in which `lanes` adjacent threads process adjacent positions. `lanes` is
/// reduced if the CTA would exceed `kChannelKernelThreads`.
dim3 get_block_shape(std::uint32_t channels, std::uint32_t lanes) {
  constexpr std::uint32_t kMinBlockThreads = 128;
  const std::uint32_t chunks = ceil_div(channels, kChunkSize);
  lanes = std::min(lanes, std::bit_floor(kChannelKernelThreads / chunks));
  return {lanes, chunks, std::max(kMinBlockThreads / (lanes * chunks), 1U)};
}

}  // namespace

void launch(const ChannelPlan& plan, const ProducerLaunchContext& launch_context) {
  with_params(plan, launch_context,
              [&]<class Element, bool ToPlanes>(const ChannelNormParams<Element, ToPlanes>& params,
                                                auto variant_index) {
                constexpr int kPositions = kVariants[variant_index].positions;
                const dim3 block = get_block_shape(params.operands.channels, ToPlanes ? 16 : 8);
                const std::uint32_t blocks = ceil_div(params.rows, block.x * block.z * kPositions);
                const int shared_bytes = block.y * kAffinePitch * sizeof(ChannelAffine);
                launch_with_metadata_blocks(channel_kernel<kPositions, Element, ToPlanes>,
                                            {blocks, block, shared_bytes}, launch_context, params);
              });
}

}  // namespace bitlane::producers
