// Each operator here has a `validate_` counterpart that only checks the arguments. The CPU
// implementations in Python call it, so they reject exactly the arguments that the GPU
// implementations reject.
#include "bitlane/gemm.h"

#include <cmath>

#include "bitlane/conv.h"
#include "bitlane/dense_gemm.h"
#include "bitlane/moe.h"
#include "torch/parameters.h"

namespace bitlane::binding {
namespace {

WorkspaceAllocator make_workspace_allocator(Call& call) {
  return [&call](std::size_t bytes) { return call.allocate_workspace(bytes); };
}

std::optional<std::int64_t> zero_to_nullopt(std::int64_t count) {
  return count == 0 ? std::nullopt : std::optional(count);
}

LinearArguments read_linear_arguments(Call& call) {
  return {.x = read_activations(call),
          .weight = read_weight(call),
          .out = read_output_spec(call),
          .bias = call.read_optional_tensor(),
          .offsets = call.read_optional_tensor(),
          .activation = static_cast<Activation>(call.read_int()),
          .gated = call.read_bool(),
          .scratch = make_workspace_allocator(call)};
}

IndexedGemmArguments read_indexed_gemm_arguments(Call& call) {
  return {call.read_tensor(), call.read_tensor(), call.read_tensor(),
          call.read_tensor(), call.read_tensor(), call.read_tensor(),
          call.read_bool(),   call.read_bool(),   make_workspace_allocator(call)};
}

MaskedGemmArguments read_masked_gemm_arguments(Call& call) {
  return {
      call.read_tensor(), call.read_tensor(), call.read_tensor(), call.read_tensor(),
      call.read_tensor(), call.read_tensor(), call.read_int64(),  make_workspace_allocator(call)};
}

/// An infinite `limit` and a `total_experts` of 0 encode `std::nullopt`.
MoeArguments read_moe_arguments(Call& call) {
  const auto infinity_to_nullopt = [](float limit) {
    return limit == INFINITY ? std::nullopt : std::optional(limit);
  };
  return {.x = read_activations(call),
          .gate_up = read_weight(call),
          .down = read_weight(call),
          .topk_ids = call.read_tensor(),
          .topk_weights = call.read_tensor(),
          .out = call.read_tensor(),
          .gate_up_bias = call.read_optional_tensor(),
          .down_bias = call.read_optional_tensor(),
          .activation = static_cast<Activation>(call.read_int()),
          .gated = call.read_bool(),
          .limit = infinity_to_nullopt(call.read_float()),
          .up_offset = call.read_float(),
          .first_expert = call.read_int64(),
          .total_experts = zero_to_nullopt(call.read_int64()),
          .workspace = call.read_optional_tensor(),
          .scratch = make_workspace_allocator(call)};
}

RouteArguments read_route_arguments(Call& call) {
  return {call.read_tensor(), call.read_tensor(), call.read_tensor(), call.read_bool()};
}

/// A `split_k` of 0 lets the heuristic select the split-K factor.
DenseGemmArguments read_dense_gemm_arguments(Call& call) {
  return {.a = call.read_tensor(),
          .b = call.read_tensor(),
          .out = read_output_spec(call),
          .c = call.read_optional_tensor(),
          .bias = call.read_optional_tensor(),
          .alpha = call.read_float(),
          .beta = call.read_float(),
          .activation = static_cast<Activation>(call.read_int()),
          .splits = zero_to_nullopt(call.read_int64()),
          .scratch = make_workspace_allocator(call)};
}

std::string get_conv_sizes_schema(const char* name) {
  return str_cat("int ", name, "_t, int ", name, "_h, int ", name, "_w, ");
}

/// Leaves the last argument, `rank`, for the caller to read.
ConvArguments read_conv_arguments(Call& call) {
  const auto read_sizes = [&] {
    return ConvSizes{call.read_int64(), call.read_int64(), call.read_int64()};
  };
  const auto read_previous_frames = [&] {
    const Activations frames = read_activations(call);
    return call.read_bool() ? std::optional(frames) : std::nullopt;
  };
  return {.x = read_activations(call),
          .weight = read_weight(call),
          .out = call.read_tensor(),
          .bias = call.read_optional_tensor(),
          .residual = call.read_optional_tensor(),
          .kernel = read_sizes(),
          .stride = read_sizes(),
          .padding = read_sizes(),
          .dilation = read_sizes(),
          .activation = static_cast<Activation>(call.read_int()),
          .causal = call.read_bool(),
          .previous = read_previous_frames(),
          .scratch = make_workspace_allocator(call)};
}

}  // namespace

void add_gemm_operators(std::vector<Operator>& operators) {
  const auto add = [&](const std::string& name, const std::string& schema, void (*run)(Call&),
                       void (*check)(Call&)) {
    operators.emplace_back(name, schema, SupportedDevices::kCuda, run);
    operators.emplace_back("validate_" + name, schema, SupportedDevices::kCpu, check);
  };
  add(
      "linear",
      str_cat(get_activations_schema("x"), ", ", get_weight_schema("weight"), ", ",
              get_output_spec_schema(),
              ", Tensor? bias, Tensor? offsets, int activation, bool gated"),
      [](Call& call) { linear(read_linear_arguments(call), call.stream()); },
      [](Call& call) { validate(read_linear_arguments(call)); });
  add(
      "indexed_gemm",
      "Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor m_indices, Tensor(out!) out, "
      "bool validate_indices, bool partial_blocks",
      [](Call& call) { indexed_gemm(read_indexed_gemm_arguments(call), call.stream()); },
      [](Call& call) { validate(read_indexed_gemm_arguments(call), call.stream()); });
  add(
      "masked_gemm",
      "Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor masked_m, Tensor(out!) out, "
      "int expected_m",
      [](Call& call) { masked_gemm(read_masked_gemm_arguments(call), call.stream()); },
      [](Call& call) { validate(read_masked_gemm_arguments(call)); });
  add(
      "moe",
      str_cat(get_activations_schema("x"), ", ", get_weight_schema("gate_up"), ", ",
              get_weight_schema("down"),
              ", Tensor topk_ids, Tensor topk_weights, Tensor(out!) out, Tensor? gate_up_bias, "
              "Tensor? down_bias, int activation, bool gated, float limit, float up_offset, "
              "int first_expert, int total_experts, Tensor(workspace!)? workspace"),
      [](Call& call) { moe(read_moe_arguments(call), call.stream()); },
      [](Call& call) { validate(read_moe_arguments(call)); });
  add(
      "route",
      "Tensor logits, Tensor(weights!) topk_weights, Tensor(ids!) topk_ids, bool normalize",
      [](Call& call) { route(read_route_arguments(call), call.stream()); },
      [](Call& call) { validate(read_route_arguments(call)); });
  add(
      "dense_gemm",
      str_cat("Tensor a, Tensor b, ", get_output_spec_schema(),
              ", Tensor? c, Tensor? bias, float alpha, float beta, int activation, int split_k"),
      [](Call& call) { dense_gemm(read_dense_gemm_arguments(call), call.stream()); },
      [](Call& call) { validate(read_dense_gemm_arguments(call)); });
  add(
      "conv",
      str_cat(get_activations_schema("x"), ", ", get_weight_schema("weight"),
              ", Tensor(out!) out, Tensor? bias, Tensor? residual, ",
              get_conv_sizes_schema("kernel"), get_conv_sizes_schema("stride"),
              get_conv_sizes_schema("padding"), get_conv_sizes_schema("dilation"),
              "int activation, bool causal, ", get_activations_schema("previous"),
              ", bool has_previous, int rank"),
      [](Call& call) {
        const ConvArguments arguments = read_conv_arguments(call);
        (call.read_int() == 2 ? conv2d : conv3d)(arguments, call.stream());
      },
      [](Call& call) {
        const ConvArguments arguments = read_conv_arguments(call);
        validate(arguments, call.read_int());
      });
}

}  // namespace bitlane::binding
