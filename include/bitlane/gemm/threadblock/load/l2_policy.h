#pragma once

#include <algorithm>
#include <climits>
#include <cute/arch/copy_sm90_desc.hpp>

#include "bitlane/gemm/problem.h"

namespace bitlane::gemm::threadblock {

using CacheHint = cute::TMA::CacheHintSm90;

/// The global memory traffic of a loader for one k-tile.
struct StageTraffic {
  int bytes;
  int weight_bytes;
  /// Greater than 1 if the L2 also fetches the weights of later k-tiles.
  int k_tiles_per_fetch;
  /// The bytes in flight per SM that hide the memory latency. A larger value only lengthens the
  /// queues in which loads of scales, activations and instructions wait, and reduces bandwidth.
  int bytes_in_flight;
};

/// The cache hint, the limit on stages in flight and the prefetch distance with which a launch
/// reads its weights.
struct L2Policy {
  CacheHint hint;
  int stages_in_flight;
  int prefetch_k_tiles;
  int k_tiles_per_fetch;

  static L2Policy make(const LaunchConfig& launch_config, const StageTraffic& stage) {
    // This is about what DRAM delivers to one SM between two kernels. A larger prefetch delays the
    // first pipeline stage.
    constexpr int kPrefetchBytes = 40 * 1024;
    const int ctas_per_sm = launch_config.ctas_per_sm;
    const bool is_streaming = launch_config.single_pass && !launch_config.single_wave;
    // Weights that are read once should not evict the activations and the output from the L2. But
    // if those fill the L2, weights fetched for a later k-tile would be evicted before they are
    // read.
    const bool evict_first =
        launch_config.single_pass && (stage.k_tiles_per_fetch == 1 || launch_config.rows_fit_l2);
    return {.hint = evict_first ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL,
            .stages_in_flight = is_streaming
                                    ? std::max(stage.bytes_in_flight / ctas_per_sm / stage.bytes, 2)
                                    : INT_MAX,
            .prefetch_k_tiles = kPrefetchBytes / ctas_per_sm / stage.weight_bytes,
            .k_tiles_per_fetch = stage.k_tiles_per_fetch};
  }
};

}  // namespace bitlane::gemm::threadblock
