#include "moe/workspace.h"

#include <algorithm>

#include "bitlane/formats/fp8_block.h"
#include "gemm/families.h"
#include "validation/checks.h"

namespace bitlane {
namespace moe_layer {
namespace {

/// This limit keeps the kernels' thread indices, over all tokens, within 31 bits.
constexpr std::int64_t kMaxTokenElements = std::int64_t{1} << 33;

void check_size(const MoeSize& size) {
  check_range("the number of experts", size.experts, 1, kMaxExperts);
  check_range("top-k", size.top_k, 1, kMaxExperts);
  check_range("the hidden size", size.hidden, 1, kMaxWidth);
  check_range("the intermediate size", size.intermediate, 1, kMaxWidth);
  const std::int64_t max_width =
      round_up(std::max(size.hidden, size.intermediate), formats::Fp8Block::kSize);
  check_range("with these sizes, the number of tokens", size.tokens, 0,
              std::min(kMaxElements / size.top_k, kMaxTokenElements) / max_width);
}

}  // namespace

WorkspaceBuffers allocate_buffers(const MoeSize& size, Arena& arena) {
  const bool has_4_bit_weights = is_4_bit(size.format);
  const auto count_row_scales = [&](std::int64_t width) {
    return has_4_bit_weights ? 0 : ceil_div(width, formats::Fp8Block::kSize);
  };
  const std::int64_t expanded_row_count = size.tokens * size.top_k;
  std::size_t prepared_bytes = has_4_bit_weights ? 0 : size.tokens * size.hidden;
  if (size.rotated) {
    prepared_bytes = std::max(
        gemm::get_mixed_input_workspace_size(size.tokens, size.hidden, true),
        gemm::get_mixed_input_workspace_size(expanded_row_count, size.intermediate, false));
  }
  return {.routing = {.offsets = arena.allocate<std::int32_t>(size.experts),
                      .tokens = arena.allocate<std::int32_t>(expanded_row_count),
                      .rows = arena.allocate<std::int32_t>(expanded_row_count)},
          .prepared = arena.allocate(prepared_bytes),
          .prepared_scales = arena.allocate<float>(size.tokens * count_row_scales(size.hidden)),
          .activations =
              arena.allocate(expanded_row_count * size.intermediate * (has_4_bit_weights ? 2 : 1)),
          .activation_scales =
              arena.allocate<float>(expanded_row_count * count_row_scales(size.intermediate)),
          .results = arena.allocate(expanded_row_count * round_up(size.hidden, kLineColumns) * 2)};
}

}  // namespace moe_layer

std::size_t moe_scratch_bytes(const MoeSize& size) {
  moe_layer::check_size(size);
  Arena sizing_arena;
  moe_layer::allocate_buffers(size, sizing_arena);
  return sizing_arena.bytes();
}

}  // namespace bitlane
