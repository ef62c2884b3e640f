#include "bitlane/producers.h"
#include "gemm/blockwise/variants.h"
#include "gemm/families.h"
#include "gemm/shards.h"
#include "producers/output_spec.h"
#include "runtime/workspace.h"

namespace bitlane::gemm {
namespace {

Family family("grouped_gemm", BITLANE_KERNEL_SHARDS > 0,
              BlockwiseVariants::kTable.describe_variants());

/// Allocates the block-FP8 codes and scales that the 16-bit activations `rows` are quantized into.
Activations allocate_quantized_activations(const Matrix& rows, Device device, Arena& arena) {
  const std::int64_t k_block_count = ceil_div(rows.width, formats::Fp8Block::kSize);
  return {arena.allocate(DType::kFloat8E4M3, device, {rows.rows, rows.width}), Format::kFp8Block,
          arena.allocate(DType::kFloat32, device, {rows.rows, k_block_count})};
}

void quantize_activations(const Matrix& rows, Plan& plan, Arena& arena, Stream stream) {
  const Activations quantized = allocate_quantized_activations(rows, plan.device, arena);
  const TensorView& scales = quantized.scales.value();
  quantize(rows.slice(0, rows.rows, plan.device), {quantized}, stream);
  plan.problem.a = {quantized.data.data, static_cast<std::uint32_t>(rows.width)};
  plan.problem.a_scale = {static_cast<const float*>(scales.data), 0, scales.strides[0], 1};
}

/// Sizes and allocates the workspace. `run` must allocate the same buffers from it, in the same
/// order.
Arena make_workspace_arena(const Plan& plan, const KernelConfig& kernel_config,
                           const WorkspaceAllocator& workspace_allocator, const Gpu& gpu) {
  Arena sizing_arena;
  if (!plan.raw_activations && !kernel_config.collective) return sizing_arena;
  if (plan.raw_activations)
    allocate_quantized_activations(*plan.raw_activations, plan.device, sizing_arena);
  if (kernel_config.collective) {
    with_collective(BlockwiseVariants::kAll.at(*kernel_config.collective),
                    [&]<Backend KernelBackend> {
                      reserve_blockwise_collective<KernelBackend>(plan, gpu, sizing_arena);
                    });
  }
  return Arena(allocate_workspace(workspace_allocator, sizing_arena.bytes()));
}

void run(Plan& plan, const KernelConfig& kernel_config,
         const WorkspaceAllocator& workspace_allocator, const GpuScope& scope, Stream stream) {
  Arena arena = make_workspace_arena(plan, kernel_config, workspace_allocator, scope.gpu());
  if (plan.raw_activations) quantize_activations(*plan.raw_activations, plan, arena, stream);
  if (kernel_config.collective) {
    with_collective(
        BlockwiseVariants::kAll.at(*kernel_config.collective), [&]<Backend KernelBackend> {
          plan.problem.is_done =
              launch_blockwise_collective<KernelBackend>(plan, scope.gpu(), arena, stream);
        });
    if (plan.problem.is_done == nullptr) return;
  }
  producers::for_each_pass(plan.problem.epilogue_params.output, &scope, stream, [&] {
    launch<BlockwiseVariants>(plan, {kernel_config, scope.gpu(), stream});
  });
}

}  // namespace

const GemmFamily kBlockwiseFamily{family, BlockwiseVariants::kTable, run};

}  // namespace bitlane::gemm
