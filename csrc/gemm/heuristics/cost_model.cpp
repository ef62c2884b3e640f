#include "gemm/heuristics/cost_model.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace bitlane::gemm {
namespace {

// In this model a k-tile is 128 elements of K, regardless of `TileConfig::k`.

constexpr double kBytesPerNs = 3000;

/// The number of tiles along M. Group sizes are in device memory, so the host knows only an upper
/// bound and an expected value.
struct MTileCounts {
  /// The maximum that the tile scheduler can produce.
  std::int64_t max_count;
  /// The count for typical group sizes. Each tile is one pass over its group's weights.
  std::int64_t expected_count;
};

bool has_random_group_sizes(GroupedLayout layout) {
  return layout == GroupedLayout::kRouted || layout == GroupedLayout::kMasked;
}

/// `shape.m` is the number of rows that are expected to belong to a group, out of `max_rows`.
MTileCounts count_m_tiles(const Shape& shape, std::int64_t max_rows, GroupedLayout layout,
                          int tile_m) {
  const std::int64_t rows = shape.m;
  const std::int64_t dense_count = ceil_div(rows, tile_m);
  if (layout == GroupedLayout::kDense || layout == GroupedLayout::kContiguous)
    return {dense_count, dense_count};
  // The expected number of non-empty groups.
  std::int64_t groups = std::min(shape.groups, shape.m);
  if (has_random_group_sizes(layout)) {
    const double nonempty_fraction = -std::expm1(-static_cast<double>(rows) / shape.groups);
    groups = static_cast<std::int64_t>(std::ceil(nonempty_fraction * shape.groups));
  }
  // With random routing, the probability that a group's size exceeds the multiple of `tile_m`
  // nearest to the mean rises about linearly over 2.5 standard deviations.
  const double mean_rows = static_cast<double>(rows) / groups;
  const double nearest_multiple = std::floor(mean_rows / tile_m + 0.5);
  const double probability =
      0.5 + (mean_rows - nearest_multiple * tile_m - 0.5) / (2.5 * std::sqrt(mean_rows));
  const double tiles_if_random =
      std::max(nearest_multiple + std::clamp(probability, 0.0, 1.0), 1.0);
  // Callers that pass offsets may also pad all groups to one size, so for them the estimate is the
  // average of the random and the equal-size case.
  const double tiles_if_equal = std::ceil(mean_rows / tile_m);
  const double tiles_per_group =
      has_random_group_sizes(layout) ? tiles_if_random : (tiles_if_random + tiles_if_equal) / 2;
  const auto expected_count = static_cast<std::int64_t>(groups * tiles_per_group);
  // In the worst case, every group and the rows after the last group each end in a tile with one
  // row.
  const std::int64_t partial_tile_count = shape.groups + std::int64_t{1};
  return {std::min(max_rows, (max_rows + partial_tile_count * (tile_m - 1)) / tile_m),
          groups > 1 ? std::max(expected_count, dense_count) : dense_count};
}

/// Returns the bytes of activations read and of output written, assuming a 16-bit output.
double get_activation_and_output_bytes(const VariantTable& table, const Shape& shape) {
  return shape.m * (shape.k * table.activation_bytes + 2.0 * shape.n * shape.parts);
}

/// Estimates the memory time. Every byte is transferred once, and each repeated pass over the
/// weights adds `kRepeatedPassCost` of a pass, because it hits in L2.
double estimate_memory_ns(const VariantTable& table, const Shape& shape, std::int64_t passes) {
  constexpr double kRepeatedPassCost = 0.04;
  const double columns = static_cast<double>(shape.n) * shape.parts;
  const double first_passes = std::min<std::int64_t>(passes, shape.groups);
  const double effective_passes = first_passes + kRepeatedPassCost * (passes - first_passes);
  return (effective_passes * columns * shape.k * table.weight_bytes +
          get_activation_and_output_bytes(table, shape)) /
         kBytesPerNs;
}

/// Returns a smooth maximum of the times `a` and `b`. It is up to 19% above the larger one when
/// they are close, because they then overlap only partially.
double combine_overlapping_times(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

/// Estimates the extra time per tile of epilogue `kind`, relative to `kBiasOnly`.
double estimate_epilogue_ns(EpilogueKind kind, const TileConfig& tile_config) {
  const double accumulator_count = tile_config.m * tile_config.n;
  if (kind == EpilogueKind::kBiasOnly) return 0;
  return kind == EpilogueKind::kActivating ? 0.015 * accumulator_count
                                           : 600 + 0.25 * accumulator_count;
}

/// Estimates the extra time per k-tile for gathering activation rows. The producer warps that
/// gather compete with the main loop warps.
double estimate_gather_ns(const Problem& problem, const Variant& variant) {
  constexpr double kRowNs = 1.5;
  const TileConfig& tile_config = variant.tile_config;
  if (variant.backend == Backend::kSm80) return 0;  // These always gather.
  return problem.row_sources != nullptr ? kRowNs * tile_config.m * tile_config.warpgroups : 0;
}

/// Estimates the time of the separate kernel that unpacks 4-bit activations.
double estimate_unpack_ns(const Shape& shape) {
  constexpr double kLaunchNs = 700;
  return kLaunchNs + 2.5 * shape.m * shape.k / kBytesPerNs;
}

/// Estimates the extra time per k-tile when the GEMM kernel decodes 4-bit activations itself, which
/// it does two rows at a time.
double estimate_decode_ns(const Shape& shape, const MTileCounts& m_tiles) {
  constexpr double kFirstPairNs = 10;
  constexpr double kPairNs = 25;
  const std::int64_t extra_pair_count = (shape.m - 1) / (2 * m_tiles.expected_count);
  return kFirstPairNs + kPairNs * extra_pair_count;
}

/// With one CTA per SM, clusters of three or four CTAs leave some SMs unused.
int get_usable_sm_count(const TileConfig& tile_config, int cluster_size, const Gpu& gpu) {
  const bool uses_all_sms = cluster_size <= 2 || tile_config.ctas_per_sm > 1;
  return uses_all_sms ? gpu.sm_count : std::max(gpu.sm_count * 8 / 9, 1);
}

/// Increases the split-K factor while that occupies idle SMs and leaves each split at least
/// `kMinKTiles` k-tiles.
int select_split_k(const TileConfig& tile_config, std::int64_t tile_count, int k_tile_count,
                   const Gpu& gpu) {
  constexpr int kMinKTiles = 4;
  int splits = 1;
  while (splits < tile_config.max_split_k && k_tile_count >= (splits + 1) * kMinKTiles &&
         tile_count * (splits + 1) <= get_usable_sm_count(tile_config, splits + 1, gpu)) {
    ++splits;
  }
  return splits;
}

/// With random group sizes, the last wave is half full on average.
double count_waves(std::int64_t cta_count, GroupedLayout layout, const Gpu& gpu) {
  const double fractional_waves = static_cast<double>(cta_count) / gpu.sm_count;
  return has_random_group_sizes(layout) && fractional_waves > 1 ? fractional_waves + 0.5
                                                                : std::ceil(fractional_waves);
}

}  // namespace

CostEstimate estimate_cost(const VariantTable& table, int variant_index, const Plan& plan,
                           const Gpu& gpu) {
  const Variant& variant = table.variants[variant_index];
  const TileConfig& tile_config = variant.tile_config;
  Shape shape = plan.problem.shape;
  shape.m = plan.expected_rows.value_or(shape.m);
  const EpilogueParams& epilogue_params = plan.problem.epilogue_params;
  const MTileCounts m_tiles =
      count_m_tiles(shape, plan.problem.shape.m, plan.problem.groups.kind, tile_config.m);
  const std::int64_t n_tile_count =
      std::int64_t{epilogue_params.gated ? 1 : shape.parts} *
      ceil_div(shape.n, tile_config.get_output_tile_n(epilogue_params));
  const std::int64_t tile_count = m_tiles.expected_count * n_tile_count;
  const int k_tile_count = ceil_div(shape.k, 128);
  const int splits = select_split_k(tile_config, tile_count, k_tile_count, gpu);

  const int cluster_size = tile_config.cluster_mode == ClusterMode::kShareOperand ? 2 : splits;
  const int resident_ctas =
      get_usable_sm_count(tile_config, cluster_size, gpu) * tile_config.ctas_per_sm;
  const std::int64_t max_ctas = round_up(m_tiles.max_count * n_tile_count * splits, cluster_size);
  const auto cta_count = static_cast<int>(
      std::min<std::int64_t>(max_ctas, std::max(resident_ctas / cluster_size, 1) * cluster_size));

  const double waves = count_waves(tile_count * splits, plan.problem.groups.kind, gpu);
  const double k_tiles_per_split =
      ceil_div(ceil_div(shape.k, tile_config.k), splits) * tile_config.k / 128.0;
  const double tile_ns =
      (variant.k_tile_ns + estimate_gather_ns(plan.problem, variant)) * k_tiles_per_split +
      variant.tile_ns + estimate_epilogue_ns(plan.get_epilogue_kind(tile_config), tile_config);
  // The last CTAs finish late by this fraction of `tile_ns`.
  constexpr double kTailFraction = 0.09;
  const LaunchConfig launch_config{
      .blocks = cta_count,
      .cluster = cluster_size,
      .ctas_per_sm = ceil_div(cta_count, gpu.sm_count),
      .single_wave = max_ctas <= resident_ctas,
      .single_pass = m_tiles.expected_count < std::int64_t{2} * shape.groups,
      .rows_fit_l2 = get_activation_and_output_bytes(table, shape) <= 0.8 * gpu.l2_bytes};
  const double memory_ns = estimate_memory_ns(table, shape, m_tiles.expected_count);
  CostEstimate result{
      {variant_index, launch_config, false},
      combine_overlapping_times(waves * tile_ns, memory_ns) + kTailFraction * tile_ns};
  if (plan.has_fp4_activations()) {
    const double decode_ns = waves * k_tiles_per_split * estimate_decode_ns(shape, m_tiles);
    result.kernel_config.decodes_rows =
        tile_config.decodes_rows && decode_ns < estimate_unpack_ns(shape);
    result.ns += result.kernel_config.decodes_rows ? decode_ns : estimate_unpack_ns(shape);
  }
  return result;
}

}  // namespace bitlane::gemm
