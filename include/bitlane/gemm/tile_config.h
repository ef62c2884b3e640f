#pragma once

#include <cstdint>

#include "bitlane/gemm/problem.h"

namespace bitlane::gemm {

enum class EpilogueKind : std::uint8_t {
  kBiasOnly,  ///< Adds the bias and stores 16-bit values.
  /// Also applies the activation in registers, and stores the input format of the family's next
  /// GEMM.
  kActivating,
  /// Supports every `EpilogueParams` option, by staging the accumulators in shared memory.
  kGeneric,
};

/// The compile-time configuration of a warp-specialized GEMM, passed as one template argument. The
/// pipeline stage count follows from the available shared memory.
struct TileConfig {
  int m;
  int n;
  int k = 128;
  /// The N extent of one FP8 MMA, which spans output columns, or output rows if `swap_ab`.
  int instruction_width = 0;
  /// The number of epilogue tiles that each warp can have in flight as TMA stores. With 0, the warp
  /// stores directly from registers.
  int store_buffers = 0;
  /// Whether the weights are the MMA's A operand, whose M extent is fixed, and the activations its
  /// B operand, whose N extent is variable.
  bool swap_ab = false;
  ClusterMode cluster_mode = ClusterMode::kNone;
  int max_split_k = 1;  ///< The maximum split-K factor across a cluster.
  int ctas_per_sm = 1;
  // For 4-bit weights: the number of consumer warpgroups, and the number of sliced-K partitions
  // into which they are divided.
  int warpgroups = 2;
  int partitions_k = 1;
  /// Whether the variant is also instantiated with `EpilogueKind::kActivating`. Each thread must
  /// then hold the same column offsets in both halves of the tile's N extent.
  bool activates = false;
  bool decodes_rows = false;  ///< Whether the kernel can decode 4-bit activations itself.

  [[nodiscard]] int get_output_tile_n(const EpilogueParams& epilogue_params) const {
    return n / (epilogue_params.gated ? 2 : 1);
  }
};

}  // namespace bitlane::gemm
