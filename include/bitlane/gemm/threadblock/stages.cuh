// Shared memory layouts of one pipeline stage, which the loaders write and the main loop reads.
// `SwizzledOperands` needs the large alignment of a swizzled tile. `UnswizzledOperands` does not,
// so it is stored separately.
#pragma once

#include <cstdint>
#include <numeric>

#include "bitlane/arch/tensor_map.h"
#include "bitlane/formats/fp4_weight_tile.h"
#include "bitlane/formats/fp8_block.h"

namespace bitlane::gemm::threadblock {

/// A pipeline stage for blockwise-scaled FP8 operands. The k-tile is one scale block, which is also
/// one 128-byte swizzled row. Set `MayBeGated` if the two halves of a tile along N can belong to
/// different weight matrices.
template <class TileShape, bool MayBeGated>
struct BlockwiseStage {
  static constexpr int kTileM = TileShape::kM;
  static constexpr int kTileN = TileShape::kN;
  static constexpr int kTileK = TileShape::kK;
  static_assert(kTileK == formats::Fp8Block::kSize && kTileK == arch::kSwizzleBytes);

  /// The largest width at which a tile's columns divide into ranges that never cross a scale block
  /// boundary. Each range has one entry in `UnswizzledOperands::b`.
  static constexpr int kScaleColumns =
      std::gcd(kTileN / (MayBeGated ? 2 : 1), formats::Fp8Block::kSize);
  static constexpr int kColumnScales = kTileN / kScaleColumns;

  /// The FP8 codes of operands A and B.
  struct SwizzledOperands {
    alignas(arch::kSwizzleAlignment) std::uint8_t a[kTileM * kTileK];
    alignas(arch::kSwizzleAlignment) std::uint8_t b[kTileN * kTileK];
  };

  /// The fp32 scales of operands A and B.
  struct alignas(16) UnswizzledOperands {
    float a[kTileM];
    float b[kColumnScales];
  };
};

/// A pipeline stage for 16-bit activations and 4-bit weights. The k-tile is a whole number of
/// weight tiles, and the K extent of each is one 128-byte swizzled row of activations.
template <class TileShape>
struct MixedInputStage {
  using WeightTile = formats::Fp4WeightTile;
  static constexpr int kTileM = TileShape::kM;
  static constexpr int kTileN = TileShape::kN;
  static constexpr int kTileK = TileShape::kK;
  static constexpr int kWeightTiles = kTileK / WeightTile::kSize;
  static_assert(kTileK % WeightTile::kSize == 0 && kTileN % WeightTile::kSize == 0 &&
                kTileM % 8 == 0);

  /// The activations, as 16-byte vectors.
  struct alignas(arch::kSwizzleAlignment) SwizzledOperands {
    uint4 units[kWeightTiles][kTileM][arch::kSwizzleBytes / sizeof(uint4)];
  };

  /// The weights, in the repacked layout.
  struct alignas(128) UnswizzledOperands {
    WeightTile weight_tiles[kTileN / WeightTile::kSize][kWeightTiles];
  };
};

}  // namespace bitlane::gemm::threadblock
