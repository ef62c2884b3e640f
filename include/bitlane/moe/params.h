// Parameters of the kernels that run before and after the two GEMMs of the MoE layer.
//
// An *expanded row* is a pair of a token and one of its top-k experts, with the index
// `token * top_k + topk_index`. The GEMMs have one *sorted row* for each expanded row whose expert
// is local, ordered by expert.
#pragma once

#include <cstdint>

#include "bitlane/core/rows.h"
#include "bitlane/producers/output.h"

namespace bitlane::moe_layer {

/// The sorted row index of an expanded row whose expert is not local.
inline constexpr std::int32_t kNonLocalExpert = -1;

struct Routing {
  std::int32_t* offsets;  ///< The exclusive end of each expert's sorted rows
  std::int32_t* tokens;   ///< The token index of each sorted row
  std::int32_t* rows;     ///< The sorted row of each expanded row, or `kNonLocalExpert`
};

struct RouteParams {
  Rows logits;
  Rows weights;
  producers::Encoding weight_encoding;
  Rows ids;
  int tokens;
  int experts;
  int top_k;
  bool normalize;
};

struct SortParams {
  Rows ids;
  bool has_int64_ids;  ///< Whether `ids` is int64 rather than int32
  int first_expert;
  int experts;
  int tokens;
  int top_k;
  Routing routing;
};

/// Parameters for quantizing the 16-bit tokens `x` to blockwise FP8.
struct QuantizeParams {
  Rows x;
  bool is_fp16;  ///< Whether `x` is fp16 rather than bf16
  int tokens;
  int width;
  producers::Fp8BlockSink sink;
};

/// The number of bf16 columns in a 128-byte L2 cache line. Rows of `CombineParams::results` are
/// padded to a multiple of it and share no cache line, so the combine kernel can discard them.
inline constexpr int kLineColumns = 64;

struct CombineParams {
  Rows results;  ///< The down projection's output, in bf16
  const std::int32_t* rows;
  Rows weights;
  producers::Encoding weight_encoding;
  int tokens;
  int top_k;
  int width;
  Rows out;
};

}  // namespace bitlane::moe_layer
