#include "gemm/heuristics/multistage_heuristics.h"

#include <algorithm>
#include <limits>

#include "bitlane/core/error.h"
#include "bitlane/core/integers.h"

namespace bitlane::gemm {
namespace {

std::int64_t count_tiles(const MultistageTileConfig& tile_config, const MultistageWork& work) {
  return ceil_div(work.rows, tile_config.m) * ceil_div(work.columns, tile_config.n);
}

double estimate_ns(const MultistageVariant& variant, const MultistageWork& work, int splits,
                   const Gpu& gpu) {
  // The time of one SM per accumulator element and byte of K.
  constexpr double kNsPerAccumulatorByte = 2.05e-4;
  constexpr double kReductionNs = 1500;
  constexpr double kPartialNs = 3e-3;
  const MultistageTileConfig& tile_config = variant.tile_config;
  // A tile's prologue and epilogue cost as much as this many bytes of K. The cost doubles when no
  // second CTA fits on the SM to hide it.
  const double overhead_k_bytes =
      2 * tile_config.shared_bytes() < gpu.shared_bytes_per_block ? 200 : 400;
  const auto padded_k_bytes = static_cast<double>(
      work.filter_tap_count * round_up(ceil_div(work.k_bytes, splits), tile_config.tile_k_bytes));
  const auto waves =
      static_cast<double>(ceil_div(count_tiles(tile_config, work) * splits, gpu.sm_count));
  const double partial_count = static_cast<double>(work.rows * work.columns) * splits;
  return waves * tile_config.m * tile_config.n * (padded_k_bytes + overhead_k_bytes) *
             kNsPerAccumulatorByte / variant.efficiency +
         (splits > 1 ? kReductionNs + kPartialNs * partial_count : 0);
}

/// Returns the largest split-K factor that only occupies idle SMs and leaves each split at least
/// `kMinSplitKBytes` of K, which is a few pipeline stages.
int get_max_useful_splits(const MultistageTileConfig& tile_config, const MultistageWork& work,
                          const Gpu& gpu) {
  constexpr int kMinSplitKBytes = 512;
  constexpr int kMaxUsefulSplits = 32;
  const std::int64_t splits =
      std::min(gpu.sm_count / count_tiles(tile_config, work), work.k_bytes / kMinSplitKBytes);
  return static_cast<int>(std::clamp<std::int64_t>(splits, 1, kMaxUsefulSplits));
}

}  // namespace

std::vector<VariantInfo> describe_variants(MultistageTable table) {
  std::vector<VariantInfo> variant_infos;
  for (const MultistageVariant& variant : table) {
    variant_infos.push_back(
        {.reason = variant.reason, .shared_bytes = variant.tile_config.shared_bytes()});
  }
  return variant_infos;
}

MultistageKernelConfig select_kernel_config(MultistageTable table, const Family& family,
                                            const MultistageWork& work, const Gpu& gpu) {
  const std::optional<int> forced = family.get_forced_variant(gpu);
  require<UnsupportedProblemError>(
      !forced || table[*forced].tile_config.quantizes || !work.quantizes, "variant ",
      forced.value_or(0), " cannot write a quantized output");
  require<UnsupportedProblemError>(
      !forced || !table[*forced].tile_config.quantizes || work.columns % 16 == 0, "variant ",
      forced.value_or(0), " requires N to be a multiple of 16, got ", work.columns);
  MultistageKernelConfig best{};
  double best_ns = std::numeric_limits<double>::infinity();
  for (int variant_index = 0; variant_index < std::ssize(table); ++variant_index) {
    const MultistageTileConfig& tile_config = table[variant_index].tile_config;
    const bool is_supported =
        family.variants()[variant_index].can_run_on(gpu) && tile_config.quantizes == work.quantizes;
    if (forced ? variant_index != *forced : !is_supported) continue;
    for (const int candidate_splits : {1, get_max_useful_splits(tile_config, work, gpu)}) {
      const int splits = work.splits.value_or(candidate_splits);
      const double ns = estimate_ns(table[variant_index], work, splits, gpu);
      if (ns < best_ns) best = {variant_index, splits};
      best_ns = std::min(best_ns, ns);
    }
  }
  return best;
}

}  // namespace bitlane::gemm
