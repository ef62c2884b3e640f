// The GEMM shapes of the self-check. They have partial tiles, span several tiles along M and N, and
// have enough k-tiles to wrap around every pipeline. The heuristic selects CUTLASS's variants for
// them.
#pragma once

#include <array>

#include "bitlane/gemm/problem.h"

namespace bitlane::self_check {

inline constexpr gemm::Shape kFp8Shape{.m = 305, .n = 256, .parts = 1, .k = 1280, .groups = 4};
inline constexpr std::array<int, kFp8Shape.groups> kFp8Offsets{130, 130, 137, 302};
inline constexpr gemm::Shape kNvfp4Shape{.m = 261, .n = 264, .parts = 1, .k = 1856, .groups = 1};

}  // namespace bitlane::self_check
