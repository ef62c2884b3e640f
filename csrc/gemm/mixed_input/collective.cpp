#include "gemm/mixed_input/collective.h"

#include <algorithm>

#include "bitlane/formats/fp4_weight_tile.h"
#include "producers/unpack.h"
#include "runtime/workspace.h"

namespace bitlane::gemm {
namespace {

using formats::Fp4Scales;
using formats::Fp4WeightTile;

producers::Fp4Source allocate_weight_chunk(int columns, int k, Arena& arena) {
  const int k_block_count = k / formats::kFp4BlockSize;
  const auto row_bytes = static_cast<std::uint32_t>(k / 2);
  return {.codes = {arena.allocate(std::size_t{row_bytes} * columns), row_bytes},
          .scales = Fp4Scales::make_swizzled(
              arena.allocate(Fp4Scales::get_swizzled_size(columns, k_block_count)), k_block_count),
          .global_scale = nullptr,
          .table = formats::E2M1::kTable,
          .rotated = false};
}

}  // namespace

const char* get_nvfp4_collective_unsupported_reason(const Plan& plan) {
  const Problem& problem = plan.problem;
  const producers::Fp4Source& activations = problem.mixed_input.a;
  if (!plan.has_fp4_activations() || problem.mixed_input.is_e0m3 ||
      !activations.scales.is_swizzled()) {
    return "activations other than NVFP4 with swizzled scales";
  }
  if (problem.groups.kind != GroupedLayout::kDense) return "grouped GEMMs";
  if (plan.epilogue != EpilogueKind::kBiasOnly) return "a fused epilogue";
  // Otherwise the tensor cores would read the scale padding, where a NaN would propagate to the
  // whole output row.
  if (problem.shape.k % (Fp4Scales::kTileBlocks * formats::kFp4BlockSize) != 0) {
    return "a K that is not a multiple of 64";
  }
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(activations.codes.data) | activations.codes.stride) % 16 ==
      0;
  return aligned ? nullptr : "codes that are not aligned to 16 bytes";
}

void for_each_nvfp4_subproblem(const Plan& plan, const WorkspaceAllocator& workspace_allocator,
                               std::size_t max_bytes, Stream stream,
                               const std::function<void(const Nvfp4Problem&)>& callback) {
  constexpr int kChunkAlignment = Fp4Scales::kTileRows;
  const Problem& problem = plan.problem;
  const Shape& shape = problem.shape;
  Arena sizing_arena;
  allocate_weight_chunk(kChunkAlignment, shape.k, sizing_arena);
  const auto chunk_n = static_cast<int>(
      std::min<std::size_t>(max_bytes / sizing_arena.bytes() * kChunkAlignment, shape.n));
  producers::Fp4Source weight = allocate_workspace_buffers(workspace_allocator, [&](Arena& arena) {
    return allocate_weight_chunk(chunk_n, shape.k, arena);
  });

  const std::int64_t n_tile_count = ceil_div(shape.n, Fp4WeightTile::kSize);
  const int k_tile_count = shape.k / Fp4WeightTile::kSize;
  for (int part = 0; part < shape.parts; ++part) {
    if (problem.mixed_input.b_global_scales != nullptr)
      weight.global_scale = problem.mixed_input.b_global_scales + part;
    for (int first_column = 0; first_column < shape.n; first_column += chunk_n) {
      const int column_count = std::min(chunk_n, shape.n - first_column);
      auto* weight_tiles =
          static_cast<Fp4WeightTile*>(problem.b.data) +
          (part * n_tile_count + first_column / Fp4WeightTile::kSize) * k_tile_count;
      producers::unpack_weight_tiles(weight_tiles, column_count, shape.k, weight, plan.device,
                                     stream);
      const auto get_chunk_pointer = [&](const Rows& rows) {
        return rows.data == nullptr ? nullptr
                                    : rows.at<std::uint16_t>(0, part * shape.n + first_column);
      };
      const Rows& out = problem.epilogue_params.output.data;
      callback({shape.m,
                column_count,
                shape.k,
                problem.mixed_input.a,
                weight,
                get_chunk_pointer(problem.epilogue_params.bias),
                {get_chunk_pointer(out), out.stride}});
    }
  }
}

}  // namespace bitlane::gemm
