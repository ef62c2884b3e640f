#include "bitlane/producers.h"
#include "producers/output_spec.h"
#include "producers/run.h"

namespace bitlane {
namespace {

using namespace producers;

constexpr std::int64_t kMaxChannels = 4096;

Planes check_planes(const Argument& video, bool is_output) {
  const auto& [data, dtype, device, shape, strides] = *video;
  if (shape.product() == 0) return {data};
  std::int64_t inner_span = 1;
  for (int axis = 4; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    require(axis >= 2 ? strides[axis] == inner_span : !is_output || strides[axis] >= inner_span,
            video.name(),
            " must be in NCDHW order, with each channel's frames contiguous, got shape ", shape,
            " with strides ", strides);
    inner_span = strides[axis] * shape[axis];
  }
  return {data, shape[0] > 1 ? strides[0] : 0, shape[1] > 1 ? strides[1] : 0};
}

void check_caches(Operands& operands, const ChannelNormArguments& arguments,
                  ChannelOperands& video) {
  const auto& [x, weight, bias, eps, silu, previous, next] = arguments;
  const auto check_cache = [&](const Argument& cache, bool is_output) {
    return check_planes(cache.check_dtype({x.dtype}).check_shape(x.shape.with(2, 2)), is_output);
  };
  if (next) {
    require(x.shape[2] > 0, "x must have a frame to update next_cache, got shape ", x.shape);
    video.next_cache = check_cache(operands.add_output("next_cache", *next), true);
  }
  if (!previous) return;
  const Argument cache = next ? operands.add_aliasable_input("previous_cache", *previous, *next)
                              : operands.add_input("previous_cache", *previous);
  video.previous_cache = check_cache(cache, false);
}

}  // namespace

void channel_norm(const ChannelNormArguments& arguments, const OutputSpec& out, Stream stream) {
  Operands operands;
  const TensorView& x = arguments.x;
  const Argument input = operands.add_input("x", x).check_dtype(k16Bit).check_rank(5);
  const Extents& shape = x.shape;
  const std::int64_t channels = shape[1];
  const std::int64_t positions = shape.with(1, 1).product();
  require(channels > 0 && channels <= kMaxChannels && positions <= kMaxRows, "x must have 1 to ",
          kMaxChannels, " channels and at most ", kMaxRows, " positions, got shape ", shape);
  const auto check_vector = [&](const char* name, const TensorView& view) {
    return operands.add_input(name, view)
        .check_dtype({x.dtype})
        .check_shape({channels})
        .check_rows(2)
        .data;
  };

  ChannelPlan plan{
      .dtype = x.dtype,
      .operands = {.x = check_planes(input, false),
                   .out = {},
                   .previous_cache = {},
                   .next_cache = {},
                   .weight = check_vector("weight", arguments.weight),
                   .bias = arguments.bias ? check_vector("bias", *arguments.bias) : nullptr,
                   .channels = to_uint32(channels),
                   .positions_per_batch_item = to_uint32(shape[2] * shape[3] * shape[4]),
                   .positions_per_frame = to_uint32(shape[3] * shape[4]),
                   .silu = arguments.silu},
      .output = {},
      .rows = to_uint32(positions),
      .norm = check_norm(channels, arguments.eps)};
  if (out.tensor.format == Format::kUnquantized) {
    require(!out.channel_scale && out.global_scale.index() == 0 && !out.tensor.rotated,
            "channel_scale, global_scale and rotation need a quantized output");
    plan.operands.out = check_planes(
        operands.add_output("out", out.tensor.data).check_dtype({x.dtype}).check_shape(shape),
        true);
    check_caches(operands, arguments, plan.operands);
  } else {
    require(out.tensor.format != Format::kFp8Block, "channel_norm cannot write block FP8");
    require(!arguments.previous_cache && !arguments.next_cache, "the caches need a 16-bit output");
    input.check_multiple(-4, kChunkSize);
    plan.output =
        check_output_spec(operands, out, {shape[0], shape[2], shape[3], shape[4], channels}, {});
  }
  run(plan, operands.device(), stream);
}

}  // namespace bitlane
