#pragma once

#include <cstdint>

#include "bitlane/core/rows.h"
#include "bitlane/producers/output.h"
#include "bitlane/producers/sources.h"

namespace bitlane::gemm {

/// The problem size of a grouped GEMM, which computes
///
///   out[row, part * n + column] = a[row, :] . b[group of row, part * n + column, :]
struct Shape {
  int m;
  int n;  ///< The column count of one part.
  /// The part count is 2 for gate and up, which each have their own scale matrix, and otherwise 1.
  int parts;
  int k;
  int groups;
  int first_row = 0;  ///< A launch covers rows [first_row, m), and `a` points to row `first_row`.
};

/// How a `GroupTable` assigns rows to groups.
enum class GroupedLayout : std::uint8_t {
  kDense,       ///< There is one group and no table.
  kOffsets,     ///< Entry g is the end row of group g. Rows past the last group are zeroed.
  kRouted,      ///< As `kOffsets`, but rows past the last group are not written.
  kMasked,      ///< Each group has m / groups rows, of which entry g counts the valid ones.
  kContiguous,  ///< Entry i is the group index of row i.
};

/// Whether the kernel that immediately precedes the GEMM in the stream writes the `GroupTable`.
/// With `kNone`, the tile scheduler reads the table without a PDL wait.
enum class PdlDependency : std::uint8_t { kUnknown, kPreviousKernel, kNone };

struct GroupTable {
  const std::int32_t* entries;
  GroupedLayout kind;
  PdlDependency dependency;
};

/// A tensor of fp32 scales with arbitrary strides.
struct ScaleMatrix {
  const float* data;
  std::int64_t group_stride;
  std::int64_t row_stride;
  std::int64_t k_tile_stride;
};

/// The operands that only a GEMM with 4-bit weights has. Any pointer may be null.
struct MixedInputOperands {
  bool is_e0m3;                  ///< Whether the format is E0M3 rather than E2M1.
  const float* b_global_scales;  ///< One scale per part of each group.
  /// The 4-bit activations. The kernel decodes them if `Problem::a.data` is null, and applies their
  /// global scale in either case.
  producers::Fp4Source a;
};

/// The epilogue's operations, in the order in which they apply. `EpilogueKind::kBiasOnly` only adds
/// the bias and stores.
struct EpilogueParams {
  const float* row_scales;  ///< One scale per row of `a`, or null.
  Rows bias;                ///< One bias row per group, or null.
  producers::Encoding bias_encoding;
  producers::GateClamp clamp;
  Activation activation;
  bool gated;  ///< Whether the result is activation(part 0) * part 1.
  producers::Output output;
};

/// A grouped GEMM whose operands have been validated.
struct Problem {
  Shape shape;
  Rows a;
  /// The weights of all groups, with a uniform row stride or, for 4-bit weights, in the repacked
  /// layout.
  Rows b;
  ScaleMatrix a_scale;
  ScaleMatrix b_scale;
  MixedInputOperands mixed_input;
  EpilogueParams epilogue_params;
  GroupTable groups;
  /// The gather indices: for each GEMM row, the row of `a` that it reads. It is null if there is no
  /// gather, which `EpilogueKind::kBiasOnly` requires.
  const std::int32_t* row_sources;
  /// Null, or a device flag that is nonzero if an earlier kernel has already computed the whole
  /// GEMM. Only the `mma.sync` variants read it.
  const int* is_done;
};

/// The GEMM `out = a @ b.T + bias` in the operand layout of Blackwell's block-scaled tensor cores.
/// Both `a` and `b` have swizzled scales.
struct Nvfp4Problem {
  int rows;
  int columns;
  int k;
  producers::Fp4Source a;
  producers::Fp4Source b;
  const void* bias;  ///< The bias may be null.
  Rows out;
};

/// How the CTAs of a cluster cooperate.
enum class ClusterMode : std::uint8_t {
  kNone,
  kShareOperand,  ///< Two CTAs compute adjacent tiles and multicast their common operand.
  kSplitK,        ///< All CTAs compute the same tile, each over its own range of K.
};

/// How a launch distributes its tiles over the SMs.
struct LaunchConfig {
  int blocks;
  int cluster;
  int ctas_per_sm;
  /// Whether all tiles run in one wave. The rasterization order is then irrelevant, and the kernel
  /// is latency-bound.
  bool single_wave;
  bool single_pass;  ///< Whether most weights are read only once.
  bool rows_fit_l2;  ///< Whether the activations and the output together fit in L2.
};

}  // namespace bitlane::gemm
