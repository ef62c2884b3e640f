#include "bitlane/producers/elementwise_kernel.cuh"
#include "producers/launch.cuh"

namespace bitlane::producers {

void launch(const ElementwisePlan& plan, const ProducerLaunchContext& launch_context) {
  const int lanes = plan.output.encoding == Encoding::kFp8Block ? kLanesPerScale : 1;
  with_params(plan, launch_context,
              [&]<class Source>(const ElementwiseParams<Source>& params, auto variant_index) {
                constexpr int kChunks = kVariants[variant_index].chunks;
                const int threads_per_row =
                    round_up(ceil_div(params.width / kChunkSize, kChunks), lanes);
                const std::uint32_t blocks =
                    ceil_div(std::int64_t{params.rows} * threads_per_row, kElementwiseThreads);
                launch_with_metadata_blocks(elementwise_kernel<kChunks, Source>,
                                            {blocks, dim3(kElementwiseThreads)}, launch_context,
                                            params, cutlass::FastDivmod(threads_per_row));
              });
}

}  // namespace bitlane::producers
