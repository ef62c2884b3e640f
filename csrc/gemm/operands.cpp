#include "gemm/operands.h"

namespace bitlane::gemm {
namespace {

using producers::Encoding;

void add_blockwise_operands(const Activations& x, const CheckedActivations& a,
                            const CheckedWeight& b, Plan& plan) {
  const Extents& strides = b.scales->strides;
  plan.problem.a_scale = {static_cast<const float*>(a.scales.data), 0, a.scales.row_stride,
                          a.scales.column_stride};
  plan.problem.b_scale = {static_cast<const float*>(b.scales->data), strides[0], strides[-2],
                          strides[-1]};
  if (x.format == Format::kUnquantized) plan.raw_activations = a.data;
}

void add_mixed_input_operands(const Activations& x, const CheckedActivations& a,
                              const Weight& weight, const CheckedWeight& b, Plan& plan) {
  require(weight.in_cells || !plan.device.is_cuda(),
          "a 4-bit weight on a GPU must be in the repacked layout, got the row-major layout. "
          "Call reorder() once after loading");
  MixedInputOperands& mixed_input = plan.problem.mixed_input;
  mixed_input.is_e0m3 = weight.format == Format::kE0m3;
  mixed_input.b_global_scales = b.global_scales;
  if (x.format != Format::kUnquantized) {
    mixed_input.a = make_fp4_source(x, a);
    plan.problem.a = {};
  } else if (weight.rotated) {
    plan.raw_activations = a.data;
    plan.element = DType::kFloat16;
  } else {
    plan.element = a.data.dtype;
  }
}

}  // namespace

const char* get_format_name(Format format, bool rotated) {
  switch (format) {
    case Format::kUnquantized:
      return "16-bit";
    case Format::kFp8Block:
      return "block FP8";
    case Format::kFp8:
      return "static FP8";
    case Format::kNvfp4:
      return rotated ? "rotated NVFP4" : "NVFP4";
    case Format::kE0m3:
      return rotated ? "rotated E0M3" : "E0M3";
  }
  return "in an unknown format";
}

void check_format_compatibility(const Activations& x, const Weight& weight) {
  if (x.format == Format::kUnquantized) {
    Argument("x", x.data).check_dtype(k16Bit);
    return;
  }
  const bool is_mixed_input = is_4_bit(weight.format);
  require((x.format == weight.format && x.rotated == weight.rotated) ||
              (x.format == Format::kFp8 && !is_mixed_input),
          "x must be 16-bit", is_mixed_input ? "" : ", static FP8", " or in the weight's format ",
          get_format_name(weight.format, weight.rotated), ", got ",
          get_format_name(x.format, x.rotated));
}

Plan make_gemm_plan(const Activations& x, const CheckedActivations& checked_x, const Weight& weight,
                    const CheckedWeight& checked_weight) {
  Plan plan{.problem = {}, .device = x.data.device};
  plan.problem.shape = {.m = static_cast<int>(checked_x.data.rows),
                        .n = static_cast<int>(checked_weight.part_rows),
                        .parts = static_cast<int>(checked_weight.parts),
                        .k = static_cast<int>(checked_weight.k),
                        .groups = static_cast<int>(checked_weight.groups)};
  plan.problem.a = checked_x.data.as_rows();
  plan.problem.b = checked_weight.codes.as_rows();
  if (is_4_bit(weight.format)) {
    add_mixed_input_operands(x, checked_x, weight, checked_weight, plan);
  } else {
    add_blockwise_operands(x, checked_x, checked_weight, plan);
  }
  return plan;
}

void select_epilogue(const Weight& weight, Plan& plan) {
  const EpilogueParams& epilogue_params = plan.problem.epilogue_params;
  const Encoding encoding = epilogue_params.output.encoding;
  const bool is_mixed_input = is_4_bit(weight.format);
  const bool is_16_bit_output = encoding == Encoding::kFloat16 || encoding == Encoding::kBFloat16;
  const DType dtype = encoding == Encoding::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  const bool is_element_set_by_activations = is_mixed_input && !plan.has_fp4_activations();
  if (!is_element_set_by_activations) plan.element = dtype;

  const bool output_matches_element = is_16_bit_output && dtype == plan.element;
  const bool has_extra_scale = epilogue_params.output.channel_scale.row.data != nullptr ||
                               (is_mixed_input && plan.raw_activations);
  const bool has_activation =
      epilogue_params.gated || epilogue_params.activation != Activation::kNone;
  if (!has_extra_scale && output_matches_element && !has_activation) {
    plan.epilogue = EpilogueKind::kBiasOnly;
  } else if (!has_extra_scale &&
             (is_mixed_input
                  ? output_matches_element || (has_activation && encoding == Encoding::kBFloat16)
                  : encoding == Encoding::kFp8Block)) {
    plan.epilogue = EpilogueKind::kActivating;
  } else {
    plan.epilogue = EpilogueKind::kGeneric;
  }
}

}  // namespace bitlane::gemm
