#pragma once

#include "bitlane/moe.h"
#include "validation/weight_checks.h"

namespace bitlane::moe_layer {

/// The tensors of a validated call.
struct CheckedLayer {
  MoeSize size;
  std::size_t workspace_size;
  CheckedActivations x;
  CheckedWeight gate_up;
  CheckedWeight down;
  Matrix ids;
  Matrix weights;
  Matrix out;
  Rows gate_up_bias;  ///< Null if there is no bias
  Rows down_bias;
  bool quantizes;              ///< Whether the layer must quantize `x` to blockwise FP8
  std::int64_t expected_rows;  ///< The expected number of expanded rows with a local expert

  [[nodiscard]] std::int64_t get_expanded_row_count() const { return size.tokens * size.top_k; }
};

/// Validates a tensor with one element for each expanded row, such as `topk_ids`. Its rows may
/// overlap, as those of a broadcast tensor do.
Matrix check_topk_tensor(const Argument& argument);

CheckedLayer check_layer(const MoeArguments& arguments);

}  // namespace bitlane::moe_layer
