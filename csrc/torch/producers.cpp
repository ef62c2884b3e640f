#include "bitlane/producers.h"

#include "torch/parameters.h"
#include "validation/checks.h"

namespace bitlane::binding {
namespace {

void run_activation(Call& call) {
  const TensorView& x = call.read_tensor();
  const auto function = static_cast<Activation>(call.read_int());
  activation(x, function, read_output_spec(call), call.stream());
}

template <bool SeparateUp>
void run_gated_activation(Call& call) {
  const Activations x = read_activations(call);
  const auto up = SeparateUp ? std::optional(read_activations(call)) : std::nullopt;
  const auto function = static_cast<Activation>(call.read_int());
  gated_activation(x, up, function, read_output_spec(call), call.stream());
}

void run_norm(Call& call) {
  const NormArguments arguments{.x = call.read_tensor(),
                                .subtract_mean = call.read_bool(),
                                .eps = call.read_float(),
                                .weight = call.read_optional_tensor(),
                                .one_plus_weight = call.read_bool(),
                                .bias = call.read_optional_tensor(),
                                .residual = call.read_optional_tensor(),
                                .residual_gate = call.read_optional_tensor(),
                                .scale = call.read_optional_tensor(),
                                .shift = call.read_optional_tensor(),
                                .gate = call.read_optional_tensor(),
                                .gate_out = call.read_optional_tensor()};
  norm(arguments, read_output_spec(call), call.stream());
}

/// `style` is the concatenation of scale, shift and gate along its columns. It is sliced here
/// because creating the views in Python would take longer than the launch.
void run_styled_norm(Call& call) {
  const TensorView& x = call.read_tensor();
  const TensorView& style = call.read_tensor();
  const Matrix rows = Argument("x", x).check_rank(2).check_matrix();
  const Argument style_argument("style", style);
  style_argument.check_dtype({x.dtype}).check_rank(2).check_shape(
      {style.shape[0] == 1 ? 1 : rows.rows, 3 * rows.width});
  const auto get_style_slice = [&](int index) {
    return style.columns(index * rows.width, rows.width);
  };
  const NormArguments arguments{.x = x,
                                .residual = call.read_optional_tensor(),
                                .residual_gate = call.read_optional_tensor(),
                                .scale = get_style_slice(0),
                                .shift = get_style_slice(1),
                                .gate = get_style_slice(2),
                                .gate_out = call.read_tensor()};
  norm(arguments, read_output_spec(call), call.stream());
}

void run_channel_norm(Call& call) {
  const ChannelNormArguments arguments{.x = call.read_tensor(),
                                       .weight = call.read_tensor(),
                                       .bias = call.read_optional_tensor(),
                                       .eps = call.read_float(),
                                       .silu = call.read_bool(),
                                       .previous_cache = call.read_optional_tensor(),
                                       .next_cache = call.read_optional_tensor()};
  channel_norm(arguments, read_output_spec(call), call.stream());
}

void run_quantize_weight(Call& call) {
  const TensorView& w = call.read_tensor();
  const Weight out = read_weight(call);
  quantize_weight(w, out, call.stream(), call.read_bool());
}

void run_repack_weight(Call& call) {
  const Weight weight = read_weight(call);
  reorder(weight, read_weight(call), call.stream());
}

void run_dequantize(Call& call) {
  const Activations x = read_activations(call);
  dequantize(x, call.read_tensor(), call.stream());
}

void run_dequantize_weight(Call& call) {
  const Weight weight = read_weight(call);
  dequantize(weight, call.read_tensor(), call.stream());
}

}  // namespace

void add_producer_operators(std::vector<Operator>& operators) {
  const auto add = [&](const char* name, const std::string& schema, void (*run)(Call&)) {
    operators.emplace_back(name, schema, SupportedDevices::kBoth, run);
  };
  const std::string x = get_activations_schema("x");
  const std::string output_schema = ", " + get_output_spec_schema();
  const std::string residual = "Tensor(residual!)? residual, Tensor? residual_gate, ";
  add("activation", "Tensor x, int activation" + output_schema, run_activation);
  add("gated_halves", x + ", int activation" + output_schema, run_gated_activation<false>);
  add("gated_pair", x + ", " + get_activations_schema("up") + ", int activation" + output_schema,
      run_gated_activation<true>);
  add("norm",
      "Tensor x, bool subtract_mean, float eps, Tensor? weight, bool one_plus_weight, "
      "Tensor? bias, " +
          residual + "Tensor? scale, Tensor? shift, Tensor? gate, Tensor(gate!)? gate_out" +
          output_schema,
      run_norm);
  add("styled_norm",
      "Tensor x, Tensor style, " + residual + "Tensor(gate!) gate_out" + output_schema,
      run_styled_norm);
  add("channel_norm",
      "Tensor x, Tensor weight, Tensor? bias, float eps, bool silu, Tensor? previous_cache, "
      "Tensor(cache!)? next_cache" +
          output_schema,
      run_channel_norm);
  add("dequantize", x + ", Tensor(out!) out", run_dequantize);
  const std::string weight = get_weight_schema("weight");
  const std::string output_weight_schema = ", " + get_weight_schema("out", true);
  add("quantize_weight", "Tensor w" + output_weight_schema + ", bool calibrated",
      run_quantize_weight);
  add("reorder", weight + output_weight_schema, run_repack_weight);
  add("dequantize_weight", weight + ", Tensor(out!) out", run_dequantize_weight);
}

}  // namespace bitlane::binding
