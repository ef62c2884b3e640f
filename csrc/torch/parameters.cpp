#include "torch/parameters.h"

#include "bitlane/core/error.h"

namespace bitlane::binding {
namespace {

/// `calibrated_scale` takes precedence. Otherwise a `constant_scale` of 0 encodes no global scale,
/// and a negative one encodes `DynamicScale`.
GlobalScale read_global_scale(Call& call) {
  const std::optional<TensorView>& calibrated = call.read_optional_tensor();
  const float constant = call.read_float();
  if (calibrated) return *calibrated;
  if (constant < 0) return DynamicScale{};
  return constant == 0 ? GlobalScale{} : constant;
}

}  // namespace

std::string get_activations_schema(const std::string& name, bool is_written) {
  const auto format_tensor_parameter = [&](const char* suffix, const char* optional) {
    return str_cat("Tensor", is_written ? str_cat('(', name, suffix, "!)") : "", optional, ' ',
                   name, suffix);
  };
  return str_cat(format_tensor_parameter("", ""), ", ", format_tensor_parameter("_scales", "?"),
                 ", ", format_tensor_parameter("_global_scale", "?"), ", int ", name, "_encoding");
}

Activations read_activations(Call& call) {
  const int encoding = call.read_int();
  return {.data = call.read_tensor(),
          .format = decode_format(encoding),
          .scales = call.read_optional_tensor(),
          .global_scale = call.read_optional_tensor(),
          .layout = decode_scale_layout(encoding),
          .rotated = is_rotated(encoding)};
}

std::string get_weight_schema(const std::string& name, bool is_written) {
  return str_cat(get_activations_schema(name, is_written), ", bool ", name, "_gated, int ", name,
                 "_rows, int ", name, "_depth");
}

/// A weight without a scales tensor is in the repacked layout. Only then is `shape` used.
Weight read_weight(Call& call) {
  const Activations tensors = read_activations(call);
  const bool gated = call.read_bool();
  const MatrixShape shape{call.read_int(), call.read_int()};
  return {.codes = tensors.data,
          .scales = tensors.scales,
          .gated = gated,
          .format = tensors.format,
          .global_scale = tensors.global_scale,
          .rotated = tensors.rotated,
          .in_cells = tensors.scales ? std::nullopt : std::optional(shape)};
}

std::string get_output_spec_schema() {
  return get_activations_schema("out", true) +
         ", Tensor? calibrated_scale, float constant_scale, Tensor? channel_scale";
}

OutputSpec read_output_spec(Call& call) {
  return {read_activations(call), read_global_scale(call), call.read_optional_tensor()};
}

}  // namespace bitlane::binding
