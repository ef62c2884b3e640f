#include <algorithm>

#include "gemm/families.h"
#include "gemm/mixed_input/rotation.h"
#include "gemm/mixed_input/variants.h"
#include "gemm/shards.h"
#include "producers/output_spec.h"
#include "producers/unpack.h"
#include "runtime/workspace.h"

namespace bitlane::gemm {
namespace {

Family family("packed_gemm", BITLANE_KERNEL_SHARDS > 0,
              MixedInputVariants::kTable.describe_variants());

/// The workspace holds one window of activation rows: their 16-bit values, followed by one fp32
/// scale per row.
std::int64_t get_workspace_row_bytes(std::int64_t k) { return 2 * k + sizeof(float); }

/// A window starts on a tile boundary of the swizzled scales.
constexpr int kWindowAlignment = formats::Fp4Scales::kTileRows;

std::int64_t get_max_window_row_count(std::int64_t k) {
  return kMaxMixedInputWorkspace / get_workspace_row_bytes(k) / kWindowAlignment * kWindowAlignment;
}

/// Returns a window size that divides `rows` about evenly. Gathered rows must all be in one window.
std::int64_t get_window_row_count(std::int64_t rows, std::int64_t k, bool gathered) {
  const std::int64_t max_row_count = get_max_window_row_count(k);
  if (gathered || rows <= max_row_count) return rows;
  return round_up(ceil_div(rows, ceil_div(rows, max_row_count)), kWindowAlignment);
}

/// Rotates or unpacks `row_count` activation rows, starting at `first_row`, into the buffer
/// `plan.problem.a`.
void prepare_activations(const Plan& plan, int first_row, int row_count,
                         [[maybe_unused]] const LaunchContext& launch_context) {
  const Problem& problem = plan.problem;
  if (plan.raw_activations) {
    if constexpr (BITLANE_ROTATION_SHARDS > 0) {
      const bool routed =
          problem.groups.kind == GroupedLayout::kRouted && problem.row_sources == nullptr;
      const std::int32_t* end_row =
          routed ? problem.groups.entries + problem.shape.groups - 1 : nullptr;
      rotate_rows(plan.raw_activations->slice(first_row, row_count, plan.device), problem.a,
                  const_cast<float*>(problem.epilogue_params.row_scales), end_row, first_row,
                  launch_context.gpu, launch_context.stream);
    }
    return;
  }
  producers::Fp4Source source = problem.mixed_input.a;
  source.codes.data = source.codes.at<std::uint8_t>(first_row, 0);
  source.scales.rows.data = source.scales.at(first_row, 0);
  producers::unpack(
      source,
      TensorView::dense(problem.a.data, plan.element, plan.device, {row_count, problem.shape.k}),
      launch_context.stream);
}

void run(Plan& plan, const KernelConfig& kernel_config,
         const WorkspaceAllocator& workspace_allocator, const GpuScope& scope, Stream stream) {
  if (kernel_config.collective) {
    return with_collective(
        MixedInputVariants::kAll.at(*kernel_config.collective), [&]<Backend KernelBackend> {
          for_each_nvfp4_subproblem(plan, workspace_allocator, kMaxMixedInputWorkspace, stream,
                                    [&](const Nvfp4Problem& subproblem) {
                                      launch_nvfp4_collective<KernelBackend>(
                                          subproblem, plan.element, scope.gpu(), stream);
                                    });
        });
  }
  const LaunchContext launch_context{kernel_config, scope.gpu(), stream};
  producers::Output& output = plan.problem.epilogue_params.output;
  if (!plan.raw_activations && (!plan.has_fp4_activations() || kernel_config.decodes_rows)) {
    return producers::for_each_pass(output, &scope, stream,
                                    [&] { launch<MixedInputVariants>(plan, launch_context); });
  }

  Shape& shape = plan.problem.shape;
  const bool gathered = plan.problem.row_sources != nullptr;
  const auto rows = static_cast<int>(plan.raw_activations ? plan.raw_activations->rows : shape.m);
  const auto window_row_count = static_cast<int>(get_window_row_count(rows, shape.k, gathered));
  void* workspace =
      allocate_workspace(workspace_allocator, window_row_count * get_workspace_row_bytes(shape.k));
  plan.problem.a = {workspace, static_cast<std::uint32_t>(shape.k)};
  if (plan.raw_activations)
    plan.problem.epilogue_params.row_scales =
        reinterpret_cast<float*>(plan.problem.a.at<std::uint16_t>(window_row_count, 0));
  producers::for_each_pass(output, &scope, stream, [&] {
    for (int first_row = 0; first_row < rows; first_row += window_row_count) {
      const int row_count = std::min(window_row_count, rows - first_row);
      prepare_activations(plan, first_row, row_count, launch_context);
      if (!gathered) {
        shape.first_row = first_row;
        shape.m = first_row + row_count;
      }
      launch<MixedInputVariants>(plan, launch_context);
    }
  });
}

}  // namespace

const GemmFamily kMixedInputFamily{family, MixedInputVariants::kTable, run};

std::size_t get_mixed_input_workspace_size(std::int64_t rows, std::int64_t k, bool gathered) {
  return (gathered ? rows : std::min(rows, get_max_window_row_count(k))) *
         get_workspace_row_bytes(k);
}

}  // namespace bitlane::gemm
