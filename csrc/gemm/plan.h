#pragma once

#include <cstdint>
#include <optional>

#include "bitlane/gemm.h"
#include "bitlane/gemm/tile_config.h"
#include "validation/checks.h"

namespace bitlane::gemm {

/// A validated GEMM call, with its element type and epilogue kind as run-time values.
struct Plan {
  Problem problem;
  /// The expected number of rows that belong to a group, if the caller has a better estimate than
  /// M.
  std::optional<int> expected_rows = std::nullopt;
  /// The output type of the `kBiasOnly` epilogue. With 4-bit weights, it is also the MMA operand
  /// type.
  DType element = DType::kBFloat16;
  /// The simplest epilogue that implements the call. Variants without `kActivating` use `kGeneric`
  /// instead.
  EpilogueKind epilogue = EpilogueKind::kBiasOnly;
  /// 16-bit activations that still have to be quantized or rotated. The result becomes `problem.a`.
  std::optional<Matrix> raw_activations = std::nullopt;
  Device device = {};  // NOLINT(readability-redundant-member-init): makes it optional.

  [[nodiscard]] EpilogueKind get_epilogue_kind(const TileConfig& tile_config) const {
    const bool needs_fallback = epilogue == EpilogueKind::kActivating && !tile_config.activates;
    return needs_fallback ? EpilogueKind::kGeneric : epilogue;
  }

  [[nodiscard]] bool has_fp4_activations() const {
    return problem.mixed_input.a.codes.data != nullptr;
  }
};

}  // namespace bitlane::gemm
