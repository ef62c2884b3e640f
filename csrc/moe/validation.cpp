#include "moe/validation.h"

#include <climits>
#include <cmath>
#include <utility>

#include "bitlane/core/integers.h"
#include "gemm/operands.h"

namespace bitlane::moe_layer {
namespace {

void check_formats(const MoeArguments& arguments) {
  const Weight& gate_up = arguments.gate_up;
  const Weight& down = arguments.down;
  require(down.format == gate_up.format && down.rotated == gate_up.rotated,
          "down must have the format and rotation of gate_up, ",
          gemm::get_format_name(gate_up.format, gate_up.rotated), ", got ",
          gemm::get_format_name(down.format, down.rotated));
  require(!is_4_bit(gate_up.format) || arguments.x.format == Format::kUnquantized,
          "x must be 16-bit with 4-bit experts, got ",
          gemm::get_format_name(arguments.x.format, arguments.x.rotated));
  gemm::check_format_compatibility(arguments.x, gate_up);
  require(gate_up.gated == arguments.gated, "gate_up must be built with gated=",
          arguments.gated ? "True for a gated" : "False for an ungated", " activation");
  require(!down.gated, "down must be built with gated=False");
}

void check_options(const MoeArguments& arguments, std::int64_t experts) {
  require(arguments.activation != Activation::kNone, "activation must be a function, got none");
  require(arguments.gated || (!arguments.limit && arguments.up_offset == 0),
          "a limit needs a gated activation");
  require(arguments.limit.value_or(1) > 0, "limit must be positive, got ",
          arguments.limit.value_or(1));
  require(std::isfinite(arguments.up_offset), "up_offset must be finite, got ",
          arguments.up_offset);
  require(arguments.first_expert >= 0 && arguments.first_expert <= INT_MAX - experts,
          "first_expert must be from 0 to ", INT_MAX - experts, ", got ", arguments.first_expert);
  const std::int64_t end = arguments.first_expert + experts;
  require(arguments.total_experts.value_or(end) >= end, "total_experts must be at least ", end,
          " (first_expert plus the number of local experts), got ",
          arguments.total_experts.value_or(end));
}

CheckedWeight check_experts(Operands& operands, const Weight& weight, const PartNames& names) {
  const CheckedWeight checked = check_weight(operands, weight, names, false);
  require(checked.shape.rank() == 3, names.whole, " must have 3 dimensions, got shape ",
          checked.shape);
  return checked;
}

}  // namespace

Matrix check_topk_tensor(const Argument& argument) {
  const Matrix matrix = argument.check_matrix();
  require(matrix.column_stride == 1 && matrix.row_stride <= kMaxStride / 2, argument.name(),
          " must have contiguous rows, at most ", kMaxStride / 2, " apart, got shape ",
          argument->shape, " with strides ", argument->strides);
  return matrix;
}

CheckedLayer check_layer(const MoeArguments& arguments) {
  check_formats(arguments);
  Operands operands;
  const CheckedActivations x = check_activations(operands, arguments.x, kXNames, false);
  const CheckedWeight gate_up =
      check_experts(operands, arguments.gate_up,
                    {"gate_up", "gate_up", "gate_up.scales", "gate_up.global_scale"});
  const CheckedWeight down =
      check_experts(operands, arguments.down, {"down", "down", "down.scales", "down.global_scale"});
  gemm::check_equal_k("x and gate_up", x.shape, gate_up.shape);
  const Extents down_shape{gate_up.groups, gate_up.k, gate_up.part_rows};
  require(down.shape == down_shape, "down must have shape ", down_shape, ", got ", down.shape);
  check_options(arguments, gate_up.groups);

  const Argument ids = operands.add_input("topk_ids", arguments.topk_ids);
  ids.check_dtype({DType::kInt32, DType::kInt64})
      .check_multiple(-1, 1)
      .check_shape(x.shape.with(-1, ids->shape[-1]));
  const Argument weights = operands.add_input("topk_weights", arguments.topk_weights)
                               .check_dtype(kAnyFloat)
                               .check_shape(ids->shape);
  const Argument out =
      operands.add_output("out", arguments.out).check_dtype(k16Bit).check_shape(x.shape);
  if (arguments.x.format == Format::kUnquantized) out.check_dtype({x.data.dtype});
  const auto check_bias = [&](const char* name, const std::optional<TensorView>& bias,
                              const CheckedWeight& weight) {
    if (!bias) return Rows{};
    const Argument rows = operands.add_input(name, *bias).check_dtype({out->dtype});
    return rows.check_shape({weight.groups, weight.shape[1]}).check_rows().as_rows();
  };
  const MoeSize size{x.data.rows, ids->shape[-1],           gate_up.groups,           gate_up.k,
                     down.k,      arguments.gate_up.format, arguments.gate_up.rotated};
  const std::size_t workspace_size = moe_scratch_bytes(size);
  if (arguments.workspace) {
    const TensorView& workspace = *operands.add_output("workspace", *arguments.workspace)
                                       .check_dtype({DType::kUInt8})
                                       .check_rank(1);
    require(std::cmp_greater_equal(workspace.shape[0], workspace_size),
            "workspace must have at least ", workspace_size, " bytes, got ", workspace.shape[0]);
    require(workspace.strides[0] == 1 && reinterpret_cast<std::uintptr_t>(workspace.data) % 16 == 0,
            "workspace must be contiguous and aligned to 16 bytes");
  }
  return {.size = size,
          .workspace_size = workspace_size,
          .x = x,
          .gate_up = gate_up,
          .down = down,
          .ids = check_topk_tensor(ids),
          .weights = check_topk_tensor(weights),
          .out = out.check_rows(),
          .gate_up_bias = check_bias("gate_up_bias", arguments.gate_up_bias, gate_up),
          .down_bias = check_bias("down_bias", arguments.down_bias, down),
          .quantizes = !is_4_bit(size.format) && arguments.x.format == Format::kUnquantized,
          .expected_rows = ceil_div(size.tokens * size.top_k * size.experts,
                                    arguments.total_experts.value_or(size.experts))};
}

}  // namespace bitlane::moe_layer
