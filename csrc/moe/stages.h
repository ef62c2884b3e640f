#pragma once

#include <cstdint>

#include "bitlane/moe/params.h"
#include "gemm/plan.h"
#include "moe/validation.h"
#include "moe/workspace.h"

namespace bitlane::moe_layer {

/// Builds the kernel parameters and GEMM plans of one MoE call, with buffers in its workspace.
class Stages {
 public:
  /// If `scatters` is true, the gate and up GEMM reads copies of the tokens in sorted order.
  /// Otherwise it gathers its rows.
  Stages(const MoeArguments& arguments, const CheckedLayer& layer, bool scatters);

  [[nodiscard]] SortParams make_sort_params() const;
  /// The result has `tokens == 0` if `x` needs no quantization.
  [[nodiscard]] QuantizeParams make_quantize_params() const;
  [[nodiscard]] gemm::Plan make_gate_up_plan() const;
  [[nodiscard]] gemm::Plan make_down_plan() const;
  [[nodiscard]] CombineParams make_combine_params() const;

  /// Returns the allocator for a GEMM that rotates its activations.
  [[nodiscard]] WorkspaceAllocator get_workspace_allocator() const;

 private:
  /// Returns a view of `codes` and `scales` in the GEMM's activation format: bf16 for 4-bit
  /// weights, and otherwise blockwise FP8.
  [[nodiscard]] CheckedActivations make_activations(void* codes, void* scales, std::int64_t rows,
                                                    std::int64_t width) const;
  [[nodiscard]] CheckedActivations get_gate_up_input() const;
  [[nodiscard]] CheckedActivations get_down_input() const;
  [[nodiscard]] Rows get_down_output() const;

  /// Plans a GEMM over the expanded rows. Its output is bf16 for fp16 tokens too, because a
  /// value can exceed fp16's range until its routing weight is applied.
  [[nodiscard]] gemm::Plan make_grouped_plan(const CheckedActivations& rows, const Weight& weight,
                                             const CheckedWeight& checked, Rows bias) const;

  const MoeArguments& arguments_;
  const CheckedLayer& layer_;
  bool scatters_;
  WorkspaceBuffers buffers_;
};

}  // namespace bitlane::moe_layer
