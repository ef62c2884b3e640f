#include "conv/plan.h"
#include "conv/variants.h"

namespace bitlane {
namespace {

Family family("conv", BITLANE_KERNEL_SHARDS > 0, gemm::describe_variants(conv::kVariants));

void run_convolution(const ConvArguments& arguments, int rank, Stream stream) {
  conv::Plan plan = conv::make_plan(arguments, rank);
  const Device device = arguments.out.device;
  require(device.is_cuda(), "convolutions in C++ need CUDA tensors, got ", device);
  if (plan.epilogue_params.rows == 0) return;
  const GpuScope scope(device);
  family.require_support(scope.gpu());

  const auto& [time, height, width] = plan.problem.axes;
  const gemm::MultistageWork work{
      .rows = plan.epilogue_params.rows,
      .columns = plan.epilogue_params.columns,
      .k_bytes = std::int64_t{plan.problem.channels} * size_of(plan.element),
      .filter_tap_count = time.kernel * height.kernel * width.kernel,
      .splits = 1};
  [[maybe_unused]] const int variant =
      select_kernel_config(conv::kVariants, family, work, scope.gpu()).variant;
  stage_operands(arguments, plan, scope, stream);
  if constexpr (BITLANE_KERNEL_SHARDS > 0) launch(plan, variant, scope.gpu(), stream);
}

}  // namespace

void validate(const ConvArguments& arguments, int rank) { conv::make_plan(arguments, rank); }
void conv2d(const ConvArguments& arguments, Stream stream) {
  run_convolution(arguments, 2, stream);
}
void conv3d(const ConvArguments& arguments, Stream stream) {
  run_convolution(arguments, 3, stream);
}

}  // namespace bitlane
