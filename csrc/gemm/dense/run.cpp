#include <cmath>

#include "bitlane/dense_gemm.h"
#include "gemm/dense/launch.h"
#include "gemm/dense/variants.h"
#include "producers/output_spec.h"
#include "runtime/gpu_scope.h"
#include "runtime/kernel_set.h"
#include "runtime/workspace.h"

namespace bitlane {
namespace {

Family family("gemm", BITLANE_KERNEL_SHARDS > 0, gemm::describe_variants(gemm::kDenseVariants));

/// This limit keeps the number of tiles along N within the maximum `gridDim.y`.
constexpr std::int64_t kMaxColumns = std::int64_t{1} << 21;
/// This limit keeps the split-K reduction's thread count, and the row count of all splits, within
/// 31 bits.
constexpr std::int64_t kMaxPartials = std::int64_t{1} << 32;

void check_options(const DenseGemmArguments& arguments, std::int64_t rows, std::int64_t columns) {
  require(columns <= kMaxColumns, "b may have at most ", kMaxColumns, " rows, got ", columns);
  require(std::isfinite(arguments.alpha) && std::isfinite(arguments.beta),
          "alpha and beta must be finite, got ", arguments.alpha, " and ", arguments.beta);
  const std::int64_t splits = arguments.splits.value_or(1);
  check_range("split_k", splits, 1, kMaxSplitK);
  require(splits == 1 || splits * rows * columns <= kMaxPartials,
          "split_k times the size of out may be at most ", kMaxPartials, ", got ",
          splits * rows * columns);
}

gemm::DensePlan make_plan(const DenseGemmArguments& arguments) {
  Operands operands;
  const Argument a = operands.add_input("a", arguments.a).check_dtype(kAnyFloat);
  const std::initializer_list<DType> element{a->dtype};
  const bool quantizes =
      arguments.out.tensor.format != Format::kUnquantized || arguments.out.channel_scale;
  const Matrix matrix_a = a.check_multiple(-1, 16 / size_of(a->dtype)).check_rows();
  const Argument b = operands.add_input("b", arguments.b).check_dtype(element).check_rank(2);
  const Matrix matrix_b = b.check_multiple(-2, quantizes ? 16 : 8)
                              .check_shape({b->shape[0], matrix_a.width})
                              .check_rows();
  const Extents shape = a->shape.with(-1, matrix_b.rows);
  check_options(arguments, matrix_a.rows, matrix_b.rows);

  gemm::MultistageEpilogueParams epilogue_params{
      .rows = static_cast<int>(matrix_a.rows),
      .columns = static_cast<int>(matrix_b.rows),
      .alpha = arguments.alpha,
      .beta = arguments.beta,
      .addend = {},
      .bias = {},
      .activation = arguments.activation,
      .output = producers::check_output_spec(operands, arguments.out, shape, element)};
  if (arguments.c) {
    const Argument c = operands.add_aliasable_input("c", *arguments.c, arguments.out.tensor.data);
    const Rows rows = c.check_dtype(element).check_shape(shape).check_rows().as_rows();
    if (arguments.beta != 0) epilogue_params.addend = rows;
  }
  if (arguments.bias) {
    const Argument bias = operands.add_input("bias", *arguments.bias).check_dtype(element);
    epilogue_params.bias = bias.check_shape({matrix_b.rows}).check_rows().as_rows();
  }
  return {a->dtype,
          {matrix_a.as_rows(), matrix_b.as_rows(), static_cast<int>(matrix_a.width)},
          epilogue_params,
          quantizes};
}

}  // namespace

void validate(const DenseGemmArguments& arguments) { make_plan(arguments); }

void dense_gemm(const DenseGemmArguments& arguments, [[maybe_unused]] Stream stream) {
  gemm::DensePlan plan = make_plan(arguments);
  const Device device = arguments.a.device;
  gemm::MultistageEpilogueParams& epilogue_params = plan.epilogue_params;
  require(device.is_cuda(), "GEMMs in C++ require CUDA tensors, got ", device);
  if (epilogue_params.rows == 0) return;
  const GpuScope scope(device);
  family.require_support(scope.gpu());

  const gemm::MultistageWork work{.rows = epilogue_params.rows,
                                  .columns = epilogue_params.columns,
                                  .k_bytes = std::int64_t{plan.operands.k} * size_of(plan.element),
                                  .quantizes = plan.quantizes,
                                  .splits = arguments.splits};
  const gemm::MultistageKernelConfig kernel_config =
      select_kernel_config(gemm::kDenseVariants, family, work, scope.gpu());
  if constexpr (BITLANE_KERNEL_SHARDS > 0) {
    const std::size_t bytes = get_split_k_workspace_size(epilogue_params, kernel_config.splits);
    void* workspace = bytes > 0 ? allocate_workspace(arguments.scratch, bytes) : nullptr;
    epilogue_params.output.is_native = uses_native_kernels(scope.gpu(), stream);
    producers::for_each_pass(epilogue_params.output, &scope, stream,
                             [&] { launch(plan, kernel_config, workspace, scope.gpu(), stream); });
  }
}

}  // namespace bitlane
