#include "gemm/blockwise/collective.h"

#include "bitlane/formats/fp8_block.h"

namespace bitlane::gemm {

const char* get_blockwise_collective_unsupported_reason(const Plan& plan) {
  constexpr int kBlockSize = formats::Fp8Block::kSize;
  const Problem& problem = plan.problem;
  const Shape& shape = problem.shape;
  if (plan.epilogue != EpilogueKind::kBiasOnly || problem.epilogue_params.bias.data != nullptr) {
    return "a bias or a fused epilogue";
  }
  if (problem.groups.kind == GroupedLayout::kRouted) return "the GEMMs of the MoE layer";
  if (shape.n % kBlockSize != 0 || shape.k % kBlockSize != 0)
    return "an N or K that is not a multiple of 128";
  // The SM90 collective derives the scale strides from the problem shape and ignores those passed
  // to it.
  const int k_tile_count = shape.k / kBlockSize;
  const auto is_dense = [&](const ScaleMatrix& scales, int rows) {
    return (scales.k_tile_stride == 1 || k_tile_count == 1) &&
           (scales.row_stride == k_tile_count || rows == 1);
  };
  const bool has_dense_scales = (plan.raw_activations || is_dense(problem.a_scale, shape.m)) &&
                                is_dense(problem.b_scale, shape.parts * (shape.n / kBlockSize));
  return has_dense_scales ? nullptr : "scales that are not dense and row-major";
}

}  // namespace bitlane::gemm
