// The variants of the MoE family differ only in how they dispatch rows to the GEMMs. The GEMMs use
// the variants of their own families.
#pragma once

#include <array>
#include <cstdint>

#include "bitlane/moe.h"

namespace bitlane::moe_layer {

struct DispatchVariant {
  const char* reason;
  int sort_warps;  ///< The number of warps that sort the rows of one expert
  /// Whether the tokens that the layer quantizes are scattered to their sorted rows. In all other
  /// cases, the gate and up GEMM gathers its rows.
  bool scatters = false;
};

inline constexpr std::array kVariants{
    DispatchVariant{"One sort warp per expert: lowest latency, for decoding", 1},
    DispatchVariant{"8 sort warps per expert: for batches", 8},
    DispatchVariant{"32 sort warps per expert: for prefill", 32},
    DispatchVariant{
        "32 sort warps per expert, scattering quantized rows: for prefill on wide experts", 32,
        true},
};

/// Returns an index into `kVariants`. `expected_rows` is the expected number of expanded rows with
/// a local expert.
inline int select_variant(const MoeSize& size, std::int64_t expected_rows) {
  // Gathering slows a compute-bound FP8 GEMM by about 10%. Scattering costs the same at an
  // intermediate size of `kCopyColumns`.
  constexpr std::int64_t kCopyColumns = 1152;
  constexpr std::int64_t kMemoryBoundRows = 128;
  const bool scatters = !is_4_bit(size.format) && size.intermediate >= kCopyColumns &&
                        expected_rows > kMemoryBoundRows * size.experts;
  // Select the minimum number of warps that has the loads of all ids in flight at once.
  constexpr std::int64_t kIdsPerWarp = 256;
  int selected_index = 0;
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    if (kVariants.at(index).scatters != scatters) continue;
    selected_index = index;
    if (kVariants.at(index).sort_warps * kIdsPerWarp >= size.tokens * size.top_k) break;
  }
  return selected_index;
}

}  // namespace bitlane::moe_layer
