#include "gemm/heuristics/heuristics.h"

#include <limits>
#include <ranges>

#include "bitlane/formats/fp8_block.h"
#include "build_config.h"
#include "gemm/heuristics/cost_model.h"
#include "runtime/kernel_set.h"

namespace bitlane::gemm {
namespace {

/// The output tile's N must be a multiple of `table.n_alignment`, or for a block-FP8 output of the
/// scale block size, so that neither straddles two tiles.
bool can_implement(const VariantTable& table, int variant_index,
                   const EpilogueParams& epilogue_params) {
  const bool is_fp8_block_output =
      epilogue_params.output.encoding == producers::Encoding::kFp8Block;
  const int alignment = is_fp8_block_output ? formats::Fp8Block::kSize : table.n_alignment;
  return table.variants[variant_index].tile_config.get_output_tile_n(epilogue_params) % alignment ==
         0;
}

KernelConfig select_fastest_variant(const VariantTable& table, Backend backend, const Plan& plan,
                                    const Gpu& gpu) {
  CostEstimate best{{}, std::numeric_limits<double>::infinity()};
  for (int variant_index = 0; variant_index < std::ssize(table.variants); ++variant_index) {
    if (table.variants[variant_index].backend != backend) continue;
    if (!can_implement(table, variant_index, plan.problem.epilogue_params)) continue;
    const CostEstimate candidate = estimate_cost(table, variant_index, plan, gpu);
    if (candidate.ns < best.ns) best = candidate;
  }
  return best.kernel_config;
}

VariantInfo describe_variant(const Variant& variant) {
  switch (variant.backend) {
    case Backend::kSm80:
      return {variant.reason};
    case Backend::kCutlass100:
      return {variant.reason, 100, 110, 0, build::kHasBlackwellGemms};
    case Backend::kCutlass120:
      return {variant.reason, 120, 121, 0, build::kHasBlackwellGemms};
    default:
      return {variant.reason, 90, 90};
  }
}

}  // namespace

std::vector<VariantInfo> VariantTable::describe_variants() const {
  return variants | std::views::transform(describe_variant) | std::ranges::to<std::vector>();
}

Backend get_preferred_backend(const Gpu& gpu, bool is_native) {
  const bool is_hopper = gpu.architecture == 90;
  if (!is_native) {
    return is_hopper && is_sm90_backend_enabled() ? Backend::kSm90 : Backend::kSm80;
  }
  if (is_hopper) return Backend::kCutlass90;
  if (!build::kHasBlackwellGemms) return Backend::kSm80;
  return gpu.architecture < 120 ? Backend::kCutlass100 : Backend::kCutlass120;
}

std::optional<int> get_min_cutlass_rows(const VariantTable& table, std::optional<int> forced,
                                        const Plan& plan, Backend preferred) {
  const std::optional<int> variant = forced ? forced : table.find(preferred);
  if (!variant || !is_cutlass(table.variants[*variant].backend) ||
      table.get_cutlass_unsupported_reason(plan) != nullptr) {
    return std::nullopt;
  }
  return forced ? 0 : table.min_cutlass_rows;
}

KernelConfig select_kernel_config(const VariantTable& table, std::optional<int> forced,
                                  const Plan& plan, const Gpu& gpu, Backend preferred) {
  if (forced && !is_cutlass(table.variants[*forced].backend)) {
    require<UnsupportedProblemError>(
        can_implement(table, *forced, plan.problem.epilogue_params), "variant ", *forced,
        " does not support this epilogue: its output tile N must be a multiple of 128 for a "
        "block-FP8 output, and otherwise of the family's N alignment");
    return estimate_cost(table, *forced, plan, gpu).kernel_config;
  }
  if (!forced && !is_cutlass(preferred)) return select_fastest_variant(table, preferred, plan, gpu);

  if (forced) {
    const char* unsupported_reason = table.get_cutlass_unsupported_reason(plan);
    require<UnsupportedProblemError>(unsupported_reason == nullptr, "variant ", *forced,
                                     " does not support ", unsupported_reason);
  }
  const Shape& shape = plan.problem.shape;
  const int mean_rows = plan.expected_rows.value_or(shape.m) / shape.groups;
  const std::optional<int> min_rows = get_min_cutlass_rows(table, forced, plan, preferred);
  std::optional<int> collective;
  if (min_rows && mean_rows >= *min_rows) collective = forced ? forced : table.find(preferred);
  const bool runs_alone = collective && plan.problem.groups.kind != GroupedLayout::kContiguous;
  KernelConfig kernel_config = runs_alone
                                   ? KernelConfig{*collective, {}, false}
                                   : select_fastest_variant(table, Backend::kSm80, plan, gpu);
  kernel_config.collective = collective;
  return kernel_config;
}

}  // namespace bitlane::gemm
