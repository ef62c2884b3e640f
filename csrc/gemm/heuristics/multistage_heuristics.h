// The heuristic that selects a variant of the dense GEMM or of the convolution.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bitlane/gemm/multistage.h"
#include "runtime/family.h"

namespace bitlane::gemm {

struct MultistageVariant {
  const char* reason;
  MultistageTileConfig tile_config;
  /// The fraction of peak `mma.sync` throughput on large problems, on an H100.
  float efficiency;
};

using MultistageTable = std::span<const MultistageVariant>;

struct MultistageWork {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t k_bytes;
  /// Each filter tap reduces over `k_bytes`, padded to whole k-tiles. It is 1 for a GEMM.
  int filter_tap_count = 1;
  bool quantizes = false;
  std::optional<int> splits = std::nullopt;
};

struct MultistageKernelConfig {
  int variant;
  int splits;
};

std::vector<VariantInfo> describe_variants(MultistageTable table);

/// Returns the forced variant of `family`, or else the fastest according to the cost model. Throws
/// if the forced variant cannot implement `work`.
MultistageKernelConfig select_kernel_config(MultistageTable table, const Family& family,
                                            const MultistageWork& work, const Gpu& gpu);

}  // namespace bitlane::gemm
