#pragma once

#include <array>

#include "gemm/heuristics/multistage_heuristics.h"

namespace bitlane::conv {

using gemm::MultistageVariant;

inline constexpr std::array kVariants{
    MultistageVariant{"128x128 tiles, three stages of 64 channels: the configuration of CUTLASS's "
                      "convolution example",
                      {.m = 128, .n = 128, .tile_k_bytes = 128, .stages = 3},
                      0.67F},
    MultistageVariant{
        "128x128 tiles, four stages of 32 channels, swizzled: for channels that 64 would pad",
        {.m = 128, .n = 128, .tile_k_bytes = 64, .stages = 4, .swizzle = 4},
        0.64F},
    MultistageVariant{"128x256 tiles: the fewest bytes per FLOP, needs 144 KB of shared memory",
                      {.m = 128, .n = 256, .tile_k_bytes = 128, .stages = 3, .swizzle = 4},
                      0.76F},
    MultistageVariant{"256x64 tiles, four stages of 32 channels: for few filters",
                      {.m = 256, .n = 64, .tile_k_bytes = 64, .stages = 4, .swizzle = 4},
                      0.57F},
    MultistageVariant{
        "64x64 tiles, five stages: for few output positions",
        {.m = 64, .n = 64, .tile_k_bytes = 128, .warp_rows = 32, .warp_columns = 32, .stages = 5},
        0.4F},
    MultistageVariant{
        "128x192 tiles: for multiples of 192 filters, needs 120 KB of shared memory",
        {.m = 128, .n = 192, .tile_k_bytes = 128, .warp_columns = 48, .stages = 3, .swizzle = 4},
        0.7F},
    MultistageVariant{
        "128x96 tiles, four stages of 32 channels: for multiples of 96 filters",
        {.m = 128, .n = 96, .tile_k_bytes = 64, .warp_columns = 48, .stages = 4, .swizzle = 4},
        0.6F},
};

}  // namespace bitlane::conv
