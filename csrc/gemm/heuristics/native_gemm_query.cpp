#include "gemm/heuristics/native_gemm_query.h"

#include "bitlane/formats/fp8_block.h"
#include "gemm/families.h"

namespace bitlane::gemm {
namespace {

/// Returns a plan with the layouts of newly allocated operands. Its pointers are never
/// dereferenced.
Plan make_dense_plan(Format format, MatrixShape weight_shape, bool has_bias) {
  alignas(16) static char placeholder;
  const auto n = static_cast<int>(weight_shape.n);
  const auto k = static_cast<int>(weight_shape.k);
  Plan plan{.problem = {}};
  Problem& problem = plan.problem;
  problem.shape = {.m = 1, .n = n, .parts = 1, .k = k, .groups = 1};
  if (has_bias) problem.epilogue_params.bias.data = &placeholder;
  if (is_4_bit(format)) {
    problem.mixed_input.is_e0m3 = format == Format::kE0m3;
    problem.mixed_input.a.codes = {&placeholder, static_cast<std::uint32_t>(k / 2)};
    problem.mixed_input.a.scales =
        formats::Fp4Scales::make_swizzled(&placeholder, k / formats::kFp4BlockSize);
  } else {
    problem.a_scale = problem.b_scale = {nullptr, 0, ceil_div(k, formats::Fp8Block::kSize), 1};
  }
  return plan;
}

}  // namespace

std::optional<int> get_native_gemm_min_rows(Format format, MatrixShape weight_shape, bool has_bias,
                                            Device device, Stream stream) {
  const GpuScope scope(device);
  const Gpu& gpu = scope.gpu();
  const GemmFamily& family = get_gemm_family(format);
  return get_min_cutlass_rows(family.table, family.family.get_forced_variant(gpu),
                              make_dense_plan(format, weight_shape, has_bias),
                              get_preferred_backend(gpu, uses_native_kernels(gpu, stream)));
}

}  // namespace bitlane::gemm
