#include "gemm/validation.h"

#include <algorithm>
#include <span>
#include <vector>

#include "bitlane/formats/fp8_block.h"
#include "gemm/operands.h"
#include "producers/output_spec.h"
#include "runtime/gpu_scope.h"
#include "validation/weight_checks.h"

namespace bitlane::gemm {
namespace {

constexpr int kBlockSize = formats::Fp8Block::kSize;
constexpr PartNames kBNames{"b", "b", "b_scale", ""};

/// Validates the output, the bias and the activation function, and adds them to `plan`.
void check_epilogue(Operands& operands, const LinearArguments& arguments, const Extents& x_shape,
                    Plan& plan) {
  const OutputSpec& out = arguments.out;
  const Shape& shape = plan.problem.shape;
  const bool quantized = out.tensor.format != Format::kUnquantized;
  require(!arguments.gated || arguments.weight.gated,
          "a gated activation needs a weight that was built with gated=True");
  const std::int64_t columns = std::int64_t{shape.n} * shape.parts;
  const bool has_two_output_parts = shape.parts == 2 && !arguments.gated;
  const int alignment =
      out.tensor.format == Format::kFp8Block && has_two_output_parts ? kBlockSize : 16;
  require(!(quantized || out.channel_scale) || shape.n % alignment == 0, "for this output, ",
          alignment, " must divide the rows of each matrix of the weight, got ", shape.n);

  EpilogueParams& epilogue_params = plan.problem.epilogue_params;
  epilogue_params.activation = arguments.activation;
  epilogue_params.gated = arguments.gated;
  epilogue_params.output = producers::check_output_spec(
      operands, out, x_shape.with(-1, arguments.gated ? shape.n : columns), k16Bit);
  if (arguments.bias) {
    const Argument bias = operands.add_input("bias", *arguments.bias).check_dtype(k16Bit);
    if (!quantized) bias.check_dtype({out.tensor.data.dtype});
    bias.check_shape(arguments.offsets ? Extents{shape.groups, columns} : Extents{columns});
    epilogue_params.bias = bias.check_rows().as_rows();
    epilogue_params.bias_encoding = producers::get_encoding(bias->dtype);
  }
  select_epilogue(arguments.weight, plan);
}

GroupTable check_group_table(const Argument& argument, std::int64_t count, GroupedLayout kind) {
  argument.check_dtype({DType::kInt32}).check_shape({count});
  return {static_cast<const std::int32_t*>(argument.check_rows(sizeof(std::int32_t)).data), kind,
          PdlDependency::kUnknown};
}

void check_index_values(std::span<const std::int32_t> indices, int groups) {
  for (std::size_t row = 0; row < indices.size(); ++row) {
    const int index = indices[row];
    require(index >= 0 && index < groups, "m_indices must be in [0, ", groups, "), got ", index,
            " at row ", row);
    const int previous = row > 0 ? indices[row - 1] : index;
    require(index >= previous, "m_indices must be sorted, got ", index, " after ", previous,
            " at row ", row);
    require(index == previous || row % kBlockSize == 0,
            "m_indices may change only at multiples of ", kBlockSize, " rows, but changes at row ",
            row);
  }
}

void check_index_values(const Plan& plan, Stream stream) {
  const Shape& shape = plan.problem.shape;
  const std::span indices(plan.problem.groups.entries, shape.m);
  if (!plan.device.is_cuda() || indices.empty()) return check_index_values(indices, shape.groups);
  std::vector<std::int32_t> host_indices(indices.size());
  GpuScope(plan.device)
      .download(host_indices.data(), indices.data(), indices.size_bytes(), stream,
                "validate_indices");
  check_index_values(host_indices, shape.groups);
}

}  // namespace

Plan make_plan(const LinearArguments& arguments) {
  check_format_compatibility(arguments.x, arguments.weight);
  Operands operands;
  const CheckedActivations x = check_activations(operands, arguments.x, kXNames, false);
  const CheckedWeight weight =
      check_weight(operands, arguments.weight, kWeightArgumentNames, false);
  const int rank = arguments.offsets ? 3 : 2;
  require(weight.shape.rank() == rank, "weight must have ", rank, " dimensions, got shape ",
          weight.shape);
  check_equal_k("x and weight", x.shape, weight.shape);

  Plan plan = make_gemm_plan(arguments.x, x, arguments.weight, weight);
  if (arguments.offsets) {
    Argument("x", arguments.x.data).check_rank(2);
    plan.problem.groups = check_group_table(operands.add_input("offsets", *arguments.offsets),
                                            weight.groups, GroupedLayout::kOffsets);
  }
  check_epilogue(operands, arguments, x.shape, plan);
  return plan;
}

Plan make_plan(const IndexedGemmArguments& arguments, Stream stream) {
  const int alignment = arguments.partial_blocks ? 16 : kBlockSize;
  Operands operands;
  Argument("a", arguments.a).check_rank(2).check_multiple(-1, alignment);
  Argument("b", arguments.b)
      .check_rank(3)
      .check_multiple(-1, alignment)
      .check_multiple(-2, alignment);
  check_equal_k("a and b", arguments.a.shape, arguments.b.shape);
  const Activations x{arguments.a, Format::kFp8Block, arguments.a_scale};
  const Weight weight{arguments.b, arguments.b_scale};
  const CheckedActivations a = check_activations(operands, x, {"a", "a", "a_scale", ""}, false);
  const CheckedWeight b = check_weight(operands, weight, kBNames, false);

  Plan plan = make_gemm_plan(x, a, weight, b);
  const Argument out = operands.add_output("out", arguments.out).check_dtype({DType::kBFloat16});
  plan.problem.epilogue_params.output.data =
      out.check_shape({a.data.rows, b.part_rows}).check_rows().as_rows();
  plan.problem.groups = check_group_table(operands.add_input("m_indices", arguments.m_indices),
                                          a.data.rows, GroupedLayout::kContiguous);
  if (arguments.validate_indices) check_index_values(plan, stream);
  return plan;
}

Plan make_plan(const MaskedGemmArguments& arguments) {
  Operands operands;
  const Argument a =
      operands.add_input("a", arguments.a).check_dtype({DType::kFloat8E4M3}).check_rank(3);
  Argument("b", arguments.b).check_rank(3);
  const Weight weight{arguments.b, arguments.b_scale};
  const CheckedWeight b = check_weight(operands, weight, kBNames, false);
  const std::int64_t rows_per_group = a->shape[1];
  const CheckedActivations rows{.shape = a->shape,
                                .data = a.check_shape({b.groups, rows_per_group, b.k}).check_rows(),
                                .scales = {},
                                .global_scale = nullptr};
  Plan plan = make_gemm_plan({arguments.a, Format::kFp8Block}, rows, weight, b);

  // Column-major scales leave gaps between groups, so their rows do not have a uniform stride.
  const Argument scales =
      operands.add_input("a_scale", arguments.a_scale).check_dtype({DType::kFloat32});
  scales.check_shape({b.groups, rows_per_group, ceil_div(b.k, kBlockSize)});
  TensorView first_group = *scales;
  first_group.shape[0] = 1;
  const Matrix group_scales = Argument("a_scale", first_group).check_matrix();
  plan.problem.a_scale = {static_cast<const float*>(scales->data),
                          scales->strides[0] - rows_per_group * group_scales.row_stride,
                          group_scales.row_stride, group_scales.column_stride};

  const Argument out = operands.add_output("out", arguments.out).check_dtype(k16Bit);
  plan.problem.epilogue_params.output.data =
      out.check_shape({b.groups, rows_per_group, b.part_rows}).check_rows().as_rows();
  plan.element = out->dtype;
  plan.problem.groups = check_group_table(operands.add_input("masked_m", arguments.masked_m),
                                          b.groups, GroupedLayout::kMasked);
  require(arguments.expected_m > 0, "expected_m must be positive, got ", arguments.expected_m);
  plan.expected_rows = static_cast<int>(b.groups * std::min(arguments.expected_m, rows_per_group));
  return plan;
}

}  // namespace bitlane::gemm
