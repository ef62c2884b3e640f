// A family's variants are compiled in shards, so that they build in parallel and the first call
// loads little code. Each `Backend` has its own shards, and variant v is in shard v modulo the
// shard count. `Variants` is the type that holds the family's variant table.
#pragma once

#include "gemm/heuristics/heuristics.h"
#include "runtime/with_constant.h"

namespace bitlane::gemm {

struct LaunchContext {
  KernelConfig kernel_config;
  Gpu gpu;
  Stream stream;
};

template <class Variants, Backend KernelBackend, int Shard>
void launch_from_shard(const Plan& plan, const LaunchContext& launch_context);

#ifdef BITLANE_SHARD
constexpr Backend kShardBackend = Backend::BITLANE_BACKEND;

/// Calls `callback<variant_index, epilogue_kind>()` for the selected variant, if this shard
/// contains it.
template <class Variants, class Callback>
void with_variant(const Plan& plan, const LaunchContext& launch_context, Callback callback) {
  with_constant<Variants::kAll.size()>(
      launch_context.kernel_config.variant, [&](auto variant_index) {
        constexpr int kVariantIndex = decltype(variant_index)::value;
        constexpr Variant kVariant = Variants::kAll[kVariantIndex];
        constexpr EpilogueKind kActivationEpilogue =
            kVariant.tile_config.activates ? EpilogueKind::kActivating : EpilogueKind::kGeneric;
        if constexpr (kVariant.backend == kShardBackend &&
                      kVariantIndex % BITLANE_SHARDS == BITLANE_SHARD) {
          switch (plan.epilogue) {
            case EpilogueKind::kBiasOnly:
              return callback.template operator()<kVariantIndex, EpilogueKind::kBiasOnly>();
            case EpilogueKind::kActivating:
              return callback.template operator()<kVariantIndex, kActivationEpilogue>();
            case EpilogueKind::kGeneric:
              return callback.template operator()<kVariantIndex, EpilogueKind::kGeneric>();
          }
        }
      });
}
#else
/// Dispatches to the shard that contains the selected variant. The heuristic selects only variants
/// whose kernels were built for the GPU.
template <class Variants>
void launch(const Plan& plan, const LaunchContext& launch_context) {
  const auto launch_if_backend_matches = [&]<Backend KernelBackend, int ShardCount> {
    if constexpr (ShardCount > 0) {
      if (Variants::kAll.at(launch_context.kernel_config.variant).backend != KernelBackend) return;
      with_constant<ShardCount>(launch_context.kernel_config.variant % ShardCount, [&](auto shard) {
        launch_from_shard<Variants, KernelBackend, decltype(shard)::value>(plan, launch_context);
      });
    }
  };
  launch_if_backend_matches.template operator()<Backend::kSm90, BITLANE_HOPPER_SHARDS>();
  launch_if_backend_matches.template operator()<Backend::kSm80, BITLANE_KERNEL_SHARDS>();
}

/// Calls `callback<backend>()` with the backend of `variant`, which must be a CUTLASS variant.
template <class Callback>
void with_collective(const Variant& variant, Callback callback) {
  const auto call_if_backend_matches = [&]<Backend KernelBackend, int ShardCount> {
    if constexpr (ShardCount > 0) {
      if (variant.backend == KernelBackend) callback.template operator()<KernelBackend>();
    }
  };
#ifdef BITLANE_CUTLASS90_SHARDS
  call_if_backend_matches.template operator()<Backend::kCutlass90, BITLANE_CUTLASS90_SHARDS>();
#endif
  call_if_backend_matches.template operator()<Backend::kCutlass100, BITLANE_CUTLASS100_SHARDS>();
  call_if_backend_matches.template operator()<Backend::kCutlass120, BITLANE_CUTLASS120_SHARDS>();
}
#endif

}  // namespace bitlane::gemm
