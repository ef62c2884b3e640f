#include <optional>

#include "bitlane/producers.h"
#include "conv/plan.h"
#include "runtime/workspace.h"

namespace bitlane::conv {
namespace {

/// Copies or dequantizes `source` into the frames of `destination` that start at `first_frame`.
void stage_frames(const Activations& source, const TensorView& destination,
                  std::int64_t first_frame, const GpuScope& scope, Stream stream) {
  Activations frames{destination};
  frames.data.data =
      static_cast<std::uint16_t*>(destination.data) + first_frame * destination.strides[1];
  frames.data.shape[1] = source.data.shape[1];
  for (std::int64_t item = 0; item < destination.shape[0]; ++item) {
    const Activations source_item = get_batch_item(source, item);
    const TensorView destination_item = get_batch_item(frames, item).data;
    if (source.format == Format::kUnquantized) {
      scope.copy(destination_item.data, source_item.data.data,
                 destination_item.shape.product() * size_of(destination_item.dtype), stream);
    } else {
      dequantize(source_item, destination_item, stream);
    }
  }
}

/// The workspace buffers of the operands that must be staged.
struct StagingBuffers {
  std::optional<TensorView> filters;
  /// The checkpoint-layout copy of a repacked weight, because `dequantize` cannot read the repacked
  /// layout.
  std::optional<Weight> unpacked_weight;
  std::optional<TensorView> x;
};

StagingBuffers allocate_staging_buffers(const ConvArguments& arguments, const Plan& plan,
                                        Arena& arena) {
  const Problem& problem = plan.problem;
  const auto& [time, height, width] = problem.axes;
  const std::int64_t k =
      std::int64_t{time.kernel} * height.kernel * width.kernel * problem.channels;
  const Device device = arguments.out.device;
  StagingBuffers staging;
  if (arguments.weight.format != Format::kUnquantized) {
    staging.filters = arena.allocate(plan.element, device, {problem.filter_count, k});
  }
  if (arguments.weight.in_cells) {
    Weight& unpacked_weight = staging.unpacked_weight.emplace(arguments.weight);
    unpacked_weight.codes = arena.allocate(DType::kUInt8, device, {problem.filter_count, k / 2});
    unpacked_weight.scales = arena.allocate(DType::kUInt8, device, {problem.filter_count, k / 16});
    unpacked_weight.in_cells.reset();
  }
  if (arguments.x.format != Format::kUnquantized || arguments.previous) {
    Extents shape = arguments.x.data.shape.with(-1, problem.channels);
    if (arguments.previous) shape[1] = time.input;
    staging.x = arena.allocate(plan.element, device, shape);
  }
  return staging;
}

}  // namespace

void stage_operands(const ConvArguments& arguments, Plan& plan, const GpuScope& scope,
                    Stream stream) {
  const bool is_unquantized =
      arguments.x.format == Format::kUnquantized && arguments.weight.format == Format::kUnquantized;
  if (is_unquantized && !arguments.previous) return;
  const auto [filters, unpacked_weight, x] = allocate_workspace_buffers(
      arguments.scratch,
      [&](Arena& arena) { return allocate_staging_buffers(arguments, plan, arena); });

  if (filters) {
    if (unpacked_weight) reorder(arguments.weight, *unpacked_weight, stream);
    dequantize(unpacked_weight.value_or(arguments.weight), *filters, stream);
    plan.problem.filters = filters->data;
  }
  if (!x) return;
  plan.problem.x = x->data;
  if (arguments.previous) {
    stage_frames(*arguments.previous, *x, 0, scope, stream);
    stage_frames(arguments.x, *x, arguments.previous->data.shape[1], scope, stream);
  } else {
    dequantize(arguments.x, *x, stream);
  }
}

}  // namespace bitlane::conv
