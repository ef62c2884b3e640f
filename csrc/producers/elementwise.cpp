#include "bitlane/producers.h"
#include "producers/output_spec.h"
#include "producers/run.h"
#include "producers/unpack.h"
#include "validation/quantized_checks.h"

namespace bitlane {
namespace {

using namespace producers;

/// Validates `out` and returns a plan whose `source` the caller must set.
ElementwisePlan make_plan(Operands& operands, const OutputSpec& out, const Extents& shape,
                          std::initializer_list<DType> unquantized_dtypes) {
  return {{},
          check_output_spec(operands, out, shape, unquantized_dtypes),
          to_uint32(shape.with(-1, 1).product()),
          to_uint32(shape[-1])};
}

}  // namespace

void quantize(const TensorView& x, const OutputSpec& out, Stream stream) {
  activation(x, Activation::kNone, out, stream);
}

void activation(const TensorView& x, Activation function, const OutputSpec& out, Stream stream) {
  Operands operands;
  const Rows rows = operands.add_input("x", x)
                        .check_dtype(kAnyFloat)
                        .check_multiple(-1, kChunkSize)
                        .check_rows()
                        .as_rows();
  ElementwisePlan plan = make_plan(operands, out, x.shape, {x.dtype});
  with_float_type(x.dtype, [&]<class Element>(Element) {
    plan.source = ElementwisePlan::Single<Element>{{rows}, function};
  });
  run(plan, operands.device(), stream);
}

void gated_activation(const Activations& x, const std::optional<Activations>& up,
                      Activation function, const OutputSpec& out, Stream stream) {
  const Activations& up_input = up ? *up : x;
  const bool is_fp4 = is_4_bit(x.format);
  require(is_fp4 ? is_4_bit(up_input.format)
                 : x.format == Format::kUnquantized && up_input.format == x.format,
          up ? "x and up must both be 16-bit or both 4-bit" : "x must be 16-bit or 4-bit");
  if (!is_fp4) {
    Argument("x", x.data).check_dtype(k16Bit);
    Argument("up", up_input.data).check_dtype({x.data.dtype});
  }
  Argument(is_fp4 ? "x.codes" : "x", x.data)
      .check_multiple(-1, kChunkSize * (up ? 1 : 2) / (is_fp4 ? 2 : 1));

  Operands operands;
  const CheckedActivations checked_gate = check_activations(operands, x, kXNames, false);
  const CheckedActivations checked_up =
      up ? check_activations(operands, *up, kUpNames, false, &checked_gate.shape) : checked_gate;
  const Extents shape = checked_gate.shape.with(-1, checked_gate.shape[-1] / (up ? 1 : 2));
  const std::uint32_t up_column = up ? 0 : to_uint32(shape[-1]);
  ElementwisePlan plan = is_fp4 ? make_plan(operands, out, shape, kAnyFloat)
                                : make_plan(operands, out, shape, {x.data.dtype});
  if (is_fp4) {
    plan.source = GatedSource<Fp4Source>{{make_fp4_source(x, checked_gate), function},
                                         make_fp4_source(up_input, checked_up),
                                         up_column};
  } else {
    with_16_bit_type(x.data.dtype, [&]<class Element>(Element) {
      plan.source = ElementwisePlan::Gated<Element>{
          {{checked_gate.data.as_rows()}, function}, {checked_up.data.as_rows()}, up_column};
    });
  }
  run(plan, operands.device(), stream);
}

void producers::unpack(Fp4Source source, const TensorView& out, Stream stream) {
  source.global_scale = nullptr;
  source.rotated = false;
  Operands operands;
  ElementwisePlan plan = make_plan(operands, {{out}}, out.shape, k16Bit);
  plan.source = source;
  plan.launches_dependents_early = true;
  run(plan, out.device, stream);
}

void dequantize(const Activations& x, const TensorView& out, Stream stream) {
  require(x.format != Format::kUnquantized, "x must be in a quantized format");
  Operands operands;
  const CheckedActivations checked =
      check_activations(operands, x, {"x", "codes", "scales", "global_scale"}, false);
  ElementwisePlan plan = make_plan(operands, {{out}}, checked.shape, kAnyFloat);
  if (is_4_bit(x.format)) {
    plan.source = make_fp4_source(x, checked);
  } else {
    plan.source = Fp8Source{checked.data.as_rows(),
                            checked.scales.as_rows(),
                            to_uint32(checked.scales.column_stride),
                            {.matrix_rows = 1, .block_rows = 1}};
  }
  run(plan, operands.device(), stream);
}

}  // namespace bitlane
