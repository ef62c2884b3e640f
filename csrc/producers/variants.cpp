#include "producers/variants.h"

#include <algorithm>

#include "bitlane/core/error.h"

namespace bitlane::producers {
namespace {

Family producer_family("producers", BITLANE_KERNEL_SHARDS > 0, get_variant_infos(kVariants));

/// More work per thread is faster only if the problem fills the GPU for many waves.
bool is_large(const Gpu& gpu, std::int64_t rows, std::int64_t width) {
  constexpr std::int64_t kChunksPerSm = 8192;
  return rows * width / kChunkSize > gpu.sm_count * kChunksPerSm;
}

bool has_row_terms(const RowPlan& plan) {
  return std::ranges::any_of(plan.operands.terms, [](const Term& term) {
    return term.rows.stride != 0 && !term.is_per_batch_item;
  });
}

bool can_implement(const Variant& variant, const RowPlan& plan) {
  return static_cast<int>(get_threads_per_row(plan.width, variant.row_chunks)) <= kRowKernelThreads;
}

/// Returns whether every vector of `variant.positions` positions is complete and aligned.
bool can_implement(const Variant& variant, const ChannelPlan& plan) {
  const ChannelOperands& operands = plan.operands;
  std::uint64_t alignment_bits = operands.positions_per_batch_item;
  if (operands.next_cache.data != nullptr) alignment_bits |= operands.positions_per_frame;
  for (const Planes& planes :
       {operands.x, operands.out, operands.previous_cache, operands.next_cache}) {
    alignment_bits |= reinterpret_cast<std::uintptr_t>(planes.data) / 2 | planes.batch_stride |
                      planes.channel_stride;
  }
  return alignment_bits % variant.positions == 0;
}

}  // namespace

const Family& get_family() { return producer_family; }

int select_variant(const ElementwisePlan& plan, const Gpu& gpu) {
  // The other sources either already have twice as many loads in flight, or mostly write.
  const bool is_single_16_bit_source =
      std::holds_alternative<ElementwisePlan::Single<formats::Float16>>(plan.source) ||
      std::holds_alternative<ElementwisePlan::Single<formats::BFloat16>>(plan.source);
  return get_family().get_forced_variant(gpu).value_or(
      is_single_16_bit_source && is_large(gpu, plan.rows, plan.width) ? 1 : 0);
}

int select_variant(const RowPlan& plan, const Gpu& gpu) {
  if (const std::optional<int> forced = get_family().get_forced_variant(gpu)) {
    require<UnsupportedProblemError>(can_implement(kVariants[*forced], plan), "variant ", *forced,
                                     " does not support a row width of ", plan.width);
    return *forced;
  }
  if (!can_implement(kVariants[1], plan)) return 3;
  // The one-chunk variant uses so many registers that occupancy limits it for long rows and for
  // rows with few loads.
  const std::int64_t threads = get_threads_per_row(plan.width, 1);
  const bool is_single_wave = threads * plan.rows <= std::int64_t{gpu.sm_count} * 640;
  const bool has_per_row_loads = plan.operands.residual.data != nullptr || has_row_terms(plan);
  const bool prefers_one_chunk =
      is_single_wave || threads <= 8 || (has_per_row_loads && threads <= 128);
  if (prefers_one_chunk && can_implement(kVariants[0], plan)) return 0;
  const auto count_padded_chunks = [&](int chunks) {
    return get_threads_per_row(plan.width, chunks) * chunks;
  };
  return is_large(gpu, plan.rows, plan.width) && count_padded_chunks(3) < count_padded_chunks(2) &&
                 threads <= 128
             ? 2
             : 1;
}

int select_variant(const ChannelPlan& plan, const Gpu& gpu) {
  if (const std::optional<int> forced = get_family().get_forced_variant(gpu)) {
    require<UnsupportedProblemError>(
        can_implement(kVariants[*forced], plan), "variant ", *forced,
        " requires frame sizes, strides and addresses that are multiples of ",
        kVariants[*forced].positions, " positions");
    return *forced;
  }
  int variant_index = plan.operands.out.data != nullptr ? 1 : 0;
  if (is_large(gpu, std::int64_t{4} * plan.rows, plan.operands.channels)) variant_index = 2;
  while (!can_implement(kVariants[variant_index], plan)) --variant_index;
  return variant_index;
}

}  // namespace bitlane::producers
