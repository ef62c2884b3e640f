#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "bitlane/gemm/tile_config.h"
#include "gemm/plan.h"
#include "runtime/family.h"

namespace bitlane::gemm {

enum class Backend : std::uint8_t {
  kSm90,  ///< Uses wgmma, TMA and clusters.
  kSm80,  ///< Uses `mma.sync` and `cp.async`, within 99 KB of shared memory.
  // The remaining backends are CUTLASS's collectives, one per architecture family.
  kCutlass90,
  kCutlass100,  ///< SM100, 103 and 110
  kCutlass120,  ///< SM120 and 121
};

constexpr bool is_cutlass(Backend backend) { return backend >= Backend::kCutlass90; }

struct Variant {
  const char* reason;
  TileConfig tile_config;
  // The cost model uses these times, measured for one SM of an H100, to rank the non-CUTLASS
  // variants.
  float k_tile_ns;  ///< The main loop time per 128 elements of K.
  float tile_ns;    ///< The prologue and epilogue time per tile.
  Backend backend = Backend::kSm90;
};

struct VariantTable {
  std::span<const Variant> variants;
  // The bytes that the kernels read per activation element and per weight element.
  double activation_bytes;
  double weight_bytes;
  int n_alignment;  ///< A tile covers a multiple of this many columns of each weight matrix.
  /// Returns null if the CUTLASS variants can implement `plan`, and otherwise the unsupported
  /// feature.
  const char* (*get_cutlass_unsupported_reason)(const Plan& plan);
  /// The minimum mean row count per group for a CUTLASS variant. Below it, the launch that prepares
  /// CUTLASS's inputs costs more than CUTLASS gains.
  int min_cutlass_rows;

  [[nodiscard]] std::vector<VariantInfo> describe_variants() const;

  /// Returns the index of the first variant of `backend`, or nullopt if there is none.
  [[nodiscard]] constexpr std::optional<int> find(Backend backend) const {
    const auto variant_index =
        std::ranges::find(variants, backend, &Variant::backend) - variants.begin();
    return variant_index < std::ssize(variants) ? std::optional(static_cast<int>(variant_index))
                                                : std::nullopt;
  }
  [[nodiscard]] constexpr TileConfig get_tile_config(Backend backend) const {
    return variants[find(backend).value()].tile_config;
  }
};

struct KernelConfig {
  int variant;
  LaunchConfig launch_config;
  bool decodes_rows;  ///< Whether the GEMM kernel decodes 4-bit activations itself.
  /// The index of the selected CUTLASS variant, if any. With `GroupedLayout::kContiguous`, CUTLASS
  /// may be unable to handle the indices, so `variant` is an `mma.sync` fallback that is launched
  /// after it. With other layouts, `variant` is the same index.
  std::optional<int> collective = std::nullopt;
};

/// Returns the backend that the heuristic prefers. `is_native` is the result of
/// `uses_native_kernels`.
Backend get_preferred_backend(const Gpu& gpu, bool is_native);

/// Returns the minimum mean row count per group for which `select_kernel_config` selects a CUTLASS
/// variant for `plan`, or nullopt if it never does.
std::optional<int> get_min_cutlass_rows(const VariantTable& table, std::optional<int> forced,
                                        const Plan& plan, Backend preferred);

/// Returns the `forced` variant, or else the fastest according to the cost model, with its launch
/// configuration. Throws if the forced variant cannot implement `plan`.
KernelConfig select_kernel_config(const VariantTable& table, std::optional<int> forced,
                                  const Plan& plan, const Gpu& gpu, Backend preferred);

}  // namespace bitlane::gemm
