#include <algorithm>
#include <numeric>

#include "bitlane/producers/row_kernel.cuh"
#include "producers/launch.cuh"

namespace bitlane::producers {
namespace {

/// Returns the CTA shape for rows of `threads` threads. Rows are grouped to form whole warps, and
/// small groups are repeated up to `kMinBlockThreads`. If a group would exceed
/// `kMaxMultiRowThreads`, the CTA has one row, padded to whole warps.
dim3 get_block_shape(std::uint32_t threads) {
  constexpr std::uint32_t kMinBlockThreads = 64;
  constexpr std::uint32_t kMaxMultiRowThreads = 384;
  const std::uint32_t rows = arch::kWarpSize / std::gcd(threads, arch::kWarpSize);
  if (threads * rows > kMaxMultiRowThreads) return {round_up(threads, arch::kWarpSize), 1};
  return {threads, rows * std::max(kMinBlockThreads / (threads * rows), 1U)};
}

}  // namespace

void launch(const RowPlan& plan, const ProducerLaunchContext& launch_context) {
  with_params(plan, launch_context,
              [&]<class Source>(const RowNormParams<Source>& params, auto variant_index) {
                constexpr Variant kVariant = kVariants[variant_index];
                const dim3 block =
                    get_block_shape(get_threads_per_row(params.width, kVariant.row_chunks));
                launch_with_metadata_blocks(row_kernel<kVariant.row_chunks, Source>,
                                            {ceil_div(params.rows, block.y), block}, launch_context,
                                            params);
              });
}

}  // namespace bitlane::producers
