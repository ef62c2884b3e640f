// The MoE layer: dispatch -> (scatter) -> gate and up GEMM -> down GEMM -> combine. Each kernel is
// launched with programmatic dependent launch (PDL).
#include "bitlane/moe.h"
#include "gemm/families.h"
#include "moe/family.h"
#include "moe/launch.h"
#include "moe/stages.h"
#include "moe/variants.h"

namespace bitlane {
namespace moe_layer {
namespace {

void run_layer(const MoeArguments& arguments, [[maybe_unused]] Stream stream) {
  const CheckedLayer layer = check_layer(arguments);
  const Device device = arguments.x.data.device;
  require(device.is_cuda(), "the MoE layer in C++ needs CUDA tensors, got ", device);
  if (layer.size.tokens == 0) return;
  const GpuScope scope(device);
  const Gpu& gpu = scope.gpu();
  family.require_support(gpu);

  // Every step that can reject the problem runs before the first launch.
  const int variant =
      family.get_forced_variant(gpu).value_or(select_variant(layer.size, layer.expected_rows));
  const bool scatters = layer.quantizes && kVariants.at(variant).scatters;
  const Stages stages(arguments, layer, scatters);
  const gemm::GemmFamily& gemm_family = gemm::get_gemm_family(layer.size.format);
  gemm::Plan gate_up = stages.make_gate_up_plan();
  gemm::Plan down = stages.make_down_plan();
  const gemm::KernelConfig gate_up_config = gemm_family.select_kernel_config(gate_up, gpu, stream);
  const gemm::KernelConfig down_config = gemm_family.select_kernel_config(down, gpu, stream);
  if constexpr (BITLANE_KERNEL_SHARDS > 0) {
    const SortParams sort = stages.make_sort_params();
    QuantizeParams dispatch_quantize_params = stages.make_quantize_params();
    if (scatters) dispatch_quantize_params.tokens = 0;
    launch_dispatch(sort, dispatch_quantize_params, variant, gpu, stream);
    if (scatters) launch_scatter(stages.make_quantize_params(), sort, gpu, stream);
    gemm_family.run(gate_up, gate_up_config, stages.get_workspace_allocator(), scope, stream);
    gemm_family.run(down, down_config, stages.get_workspace_allocator(), scope, stream);
    launch_combine(stages.make_combine_params(), layer.out.dtype, gpu, stream);
  }
}

}  // namespace

Family family("moe", BITLANE_KERNEL_SHARDS > 0, get_variant_infos(kVariants));

}  // namespace moe_layer

void validate(const MoeArguments& arguments) { moe_layer::check_layer(arguments); }

void moe(const MoeArguments& arguments, Stream stream) { moe_layer::run_layer(arguments, stream); }

}  // namespace bitlane
