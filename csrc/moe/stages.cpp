#include "moe/stages.h"

#include <cmath>

#include "bitlane/formats/fp8_block.h"
#include "gemm/operands.h"
#include "producers/output_spec.h"
#include "runtime/workspace.h"

namespace bitlane::moe_layer {
namespace {

WorkspaceBuffers allocate_layer_buffers(const MoeArguments& arguments, const CheckedLayer& layer) {
  Arena arena(arguments.workspace ? arguments.workspace->data
                                  : allocate_workspace(arguments.scratch, layer.workspace_size));
  return allocate_buffers(layer.size, arena);
}

}  // namespace

Stages::Stages(const MoeArguments& arguments, const CheckedLayer& layer, bool scatters)
    : arguments_(arguments),
      layer_(layer),
      scatters_(scatters),
      buffers_(allocate_layer_buffers(arguments, layer)) {}

SortParams Stages::make_sort_params() const {
  return {.ids = layer_.ids.as_rows(),
          .has_int64_ids = layer_.ids.dtype == DType::kInt64,
          .first_expert = static_cast<int>(arguments_.first_expert),
          .experts = static_cast<int>(layer_.size.experts),
          .tokens = static_cast<int>(layer_.size.tokens),
          .top_k = static_cast<int>(layer_.size.top_k),
          .routing = buffers_.routing};
}

QuantizeParams Stages::make_quantize_params() const {
  const CheckedActivations rows = get_gate_up_input();
  return {.x = layer_.x.data.as_rows(),
          .is_fp16 = layer_.x.data.dtype == DType::kFloat16,
          .tokens = layer_.quantizes ? static_cast<int>(layer_.size.tokens) : 0,
          .width = static_cast<int>(layer_.size.hidden),
          .sink = {rows.data.as_rows(), rows.scales.as_rows()}};
}

gemm::Plan Stages::make_gate_up_plan() const {
  gemm::Plan plan = make_grouped_plan(get_gate_up_input(), arguments_.gate_up, layer_.gate_up,
                                      layer_.gate_up_bias);
  if (!scatters_) plan.problem.row_sources = buffers_.routing.tokens;
  // Scattering and rotation add a launch between the sort and the GEMM. Without them, the sort is
  // the GEMM's previous kernel, so the group table is valid only after the PDL wait.
  if (!scatters_ && !layer_.size.rotated)
    plan.problem.groups.dependency = gemm::PdlDependency::kPreviousKernel;

  gemm::EpilogueParams& epilogue_params = plan.problem.epilogue_params;
  if (arguments_.limit || arguments_.up_offset != 0) {
    epilogue_params.clamp = {arguments_.limit.value_or(INFINITY), arguments_.up_offset};
  }
  epilogue_params.activation = arguments_.activation;
  epilogue_params.gated = arguments_.gated;
  const CheckedActivations out = get_down_input();
  epilogue_params.output.data = out.data.as_rows();
  if (!is_4_bit(layer_.size.format)) {
    epilogue_params.output.encoding = producers::Encoding::kFp8Block;
    epilogue_params.output.scales.rows = out.scales.as_rows();
  }
  gemm::select_epilogue(arguments_.gate_up, plan);
  return plan;
}

gemm::Plan Stages::make_down_plan() const {
  gemm::Plan plan =
      make_grouped_plan(get_down_input(), arguments_.down, layer_.down, layer_.down_bias);
  plan.problem.epilogue_params.output.data = get_down_output();
  gemm::select_epilogue(arguments_.down, plan);
  return plan;
}

CombineParams Stages::make_combine_params() const {
  return {.results = get_down_output(),
          .rows = buffers_.routing.rows,
          .weights = layer_.weights.as_rows(),
          .weight_encoding = producers::get_encoding(layer_.weights.dtype),
          .tokens = static_cast<int>(layer_.size.tokens),
          .top_k = static_cast<int>(layer_.size.top_k),
          .width = static_cast<int>(layer_.size.hidden),
          .out = layer_.out.as_rows()};
}

WorkspaceAllocator Stages::get_workspace_allocator() const {
  return [this](std::size_t) { return buffers_.prepared; };
}

CheckedActivations Stages::make_activations(void* codes, void* scales, std::int64_t rows,
                                            std::int64_t width) const {
  const std::int64_t blocks = ceil_div(width, formats::Fp8Block::kSize);
  const DType dtype = is_4_bit(layer_.size.format) ? DType::kBFloat16 : DType::kFloat8E4M3;
  return {.shape = {rows, width},
          .data = {codes, dtype, rows, width, width, 1},
          .scales = {scales, DType::kFloat32, rows, blocks, blocks, 1},
          .global_scale = nullptr};
}

CheckedActivations Stages::get_gate_up_input() const {
  const std::int64_t width = layer_.size.hidden;
  if (!layer_.quantizes) return layer_.x;
  if (!scatters_)
    return make_activations(buffers_.prepared, buffers_.prepared_scales, layer_.size.tokens, width);
  return make_activations(buffers_.results,
                          buffers_.results + layer_.get_expanded_row_count() * width,
                          layer_.get_expanded_row_count(), width);
}

CheckedActivations Stages::get_down_input() const {
  return make_activations(buffers_.activations, buffers_.activation_scales,
                          layer_.get_expanded_row_count(), layer_.size.intermediate);
}

Rows Stages::get_down_output() const {
  return {buffers_.results, static_cast<std::uint32_t>(round_up(layer_.size.hidden, kLineColumns))};
}

gemm::Plan Stages::make_grouped_plan(const CheckedActivations& rows, const Weight& weight,
                                     const CheckedWeight& checked, Rows bias) const {
  const Format format = is_4_bit(weight.format) ? Format::kUnquantized : Format::kFp8Block;
  gemm::Plan plan = gemm::make_gemm_plan({arguments_.x.data, format}, rows, weight, checked);
  plan.problem.shape.m = static_cast<int>(layer_.get_expanded_row_count());
  plan.problem.groups = {buffers_.routing.offsets, gemm::GroupedLayout::kRouted,
                         gemm::PdlDependency::kNone};
  plan.expected_rows = static_cast<int>(layer_.expected_rows);
  gemm::EpilogueParams& epilogue_params = plan.problem.epilogue_params;
  epilogue_params.bias = bias;
  epilogue_params.bias_encoding = producers::get_encoding(layer_.out.dtype);
  epilogue_params.output.encoding = producers::Encoding::kBFloat16;
  return plan;
}

}  // namespace bitlane::moe_layer
