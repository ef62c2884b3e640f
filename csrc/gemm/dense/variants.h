#pragma once

#include <array>

#include "gemm/heuristics/multistage_heuristics.h"

namespace bitlane::gemm {

inline constexpr std::array kDenseVariants{
    MultistageVariant{
        "128x128 tiles, four stages of 64 bytes: the configuration of CUTLASS's TF32 example",
        {.m = 128, .n = 128, .tile_k_bytes = 64, .stages = 4},
        0.65F},
    MultistageVariant{
        "128x128 tiles, three stages of 128 bytes, swizzled: large GEMMs within 99 KB",
        {.m = 128, .n = 128, .tile_k_bytes = 128, .stages = 3, .swizzle = 8},
        0.7F},
    MultistageVariant{"128x256 tiles, swizzled: the fewest bytes loaded per FLOP, where 144 KB fit",
                      {.m = 128, .n = 256, .tile_k_bytes = 128, .stages = 3, .swizzle = 4},
                      0.745F},
    MultistageVariant{
        "64x64 tiles, five stages: for small GEMMs and small M",
        {.m = 64, .n = 64, .tile_k_bytes = 128, .warp_rows = 32, .warp_columns = 32, .stages = 5},
        0.45F},
    MultistageVariant{
        "128x128 tiles with the fused epilogue that writes NVFP4, E0M3 or FP8",
        {.m = 128, .n = 128, .tile_k_bytes = 128, .stages = 3, .swizzle = 8, .quantizes = true},
        0.69F},
};

}  // namespace bitlane::gemm
