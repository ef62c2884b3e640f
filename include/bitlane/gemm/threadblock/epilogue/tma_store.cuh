#pragma once

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <numeric>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/arch/fragment.cuh"
#include "bitlane/arch/tensor_map.h"
#include "bitlane/formats/elements.h"
#include "bitlane/gemm/threadblock/epilogue/tile_output.cuh"

namespace bitlane::gemm::threadblock {

/// Stores accumulators as 16-bit values through TMA.
///
/// Each warp works independently, with no CTA barrier: it stages its MMA rows, one epilogue tile at
/// a time, in `Buffers` private shared-memory buffers. The TMA stores overlap the main loop of the
/// next tile. If the row mask selects only some rows of an epilogue tile, the warp copies those
/// rows itself.
template <class Element, class Accumulator, int Warps, int Buffers, bool SwapAB>
class TmaStore {
  static constexpr int kEpilogueTileWidth = SwapAB ? std::gcd(Accumulator::kWidth, 32) : 64;
  static constexpr int kEpilogueTileRows = SwapAB ? kEpilogueTileWidth : Accumulator::kMmaRows;
  static constexpr int kEpilogueTileColumns = SwapAB ? Accumulator::kMmaRows : kEpilogueTileWidth;
  static constexpr int kEpilogueTiles = Accumulator::kWidth / kEpilogueTileWidth;
  static constexpr int kUnitsPerRow = kEpilogueTileColumns / 8;
  static_assert(Accumulator::kMmaTilesM == 1 || Accumulator::kMmaTileStride == arch::kMmaM);
  static_assert(sizeof(Element) == 2 && kEpilogueTiles % Buffers == 0 &&
                kEpilogueTileWidth % 16 == 0);

 public:
  struct Params {
    CUtensorMap map;  ///< Its coordinates are (column, row, part)
    TileOutput<Element> output;
  };

  /// A shared-memory buffer whose rows are swizzled in 16-byte units.
  struct alignas(kUnitsPerRow * 128) EpilogueTile {
    uint4 units[kEpilogueTileRows][kUnitsPerRow];

    BITLANE_DEVICE uint4& at(int row, int unit) {
      return units[row][unit ^ (row % 8 * kUnitsPerRow / 8)];
    }
  };

  struct SharedStorage {
    EpilogueTile epilogue_tiles[Warps][Buffers];
  };

  static Params make_params(const Problem& problem) {
    const Shape& shape = problem.shape;
    const TileOutput<Element> output = TileOutput<Element>::make(problem);
    return {arch::make_tensor_map(output.out.data, sizeof(Element),
                                  {{shape.n, 1, kEpilogueTileColumns},
                                   {shape.m, output.out.stride, kEpilogueTileRows},
                                   {shape.parts, shape.n}}),
            output};
  }

  BITLANE_DEVICE TmaStore(const Params& params, SharedStorage& storage, int warp)
      : params_(params),
        epilogue_tiles_(storage.epilogue_tiles[warp]),
        first_mma_row_(warp * Accumulator::kMmaRows) {
    if (warp == 0 && arch::lane_index() == 0) cute::prefetch_tma_descriptor(&params.map);
  }

  BITLANE_DEVICE void store(const WorkTileInfo& tile, int first_column, const Accumulator& accum) {
    BITLANE_UNROLL
    for (int index = 0; index < kEpilogueTiles; ++index) {
      const int row = SwapAB ? index * kEpilogueTileWidth : first_mma_row_;
      const int column = first_column + (SwapAB ? first_mma_row_ : index * kEpilogueTileWidth);
      const std::uint32_t row_mask = tile.get_row_mask_bits(row) & kFullRowMask;
      EpilogueTile& epilogue_tile = epilogue_tiles_[index % Buffers];
      cute::tma_store_wait<Buffers - 1>();
      __syncwarp();
      write_accumulators(accum.values + index * kEpilogueTileWidth / 2, epilogue_tile);
      cute::tma_store_fence();
      __syncwarp();
      if (row_mask != kFullRowMask) {
        copy_rows(tile, row_mask, row, column, epilogue_tile);
      } else if (arch::lane_index() == 0) {
        cute::SM90_TMA_STORE_3D::copy(&params_.map, &epilogue_tile, tile.first_column + column,
                                      tile.first_row + row, tile.part);
      }
      // Commit a group even if it is empty, so that the count in `tma_store_wait` always refers to
      // the buffer that is about to be reused.
      cute::tma_store_arrive();
    }
  }

  /// Waits for the pending TMA stores, because the shared memory that they read must outlive them.
  BITLANE_DEVICE void finish() { cute::tma_store_wait<0>(); }

 private:
  static constexpr std::uint32_t kFullRowMask = ~0U >> (32 - kEpilogueTileRows);

  /// Each `stmatrix` instruction stores 16 MMA rows by 16 MMA columns, transposed if `SwapAB`.
  BITLANE_DEVICE void write_accumulators(const float* first_value,
                                         EpilogueTile& epilogue_tile) const {
    using Store = std::conditional_t<SwapAB, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    const TileOutput<Element>& output = params_.output;
    const int lane = arch::lane_index();
    BITLANE_UNROLL
    for (int mma_m = 0; mma_m < Accumulator::kMmaTilesM; ++mma_m) {
      BITLANE_UNROLL
      for (int mma_column = 0; mma_column < kEpilogueTileWidth; mma_column += 16) {
        const float* values = first_value + mma_m * Accumulator::kMmaTileSize + mma_column / 2;
        uint4& unit = SwapAB ? epilogue_tile.at(mma_column + lane / 16 * 8 + lane % 8,
                                                mma_m * 2 + lane / 8 % 2)
                             : epilogue_tile.at(lane % 16, mma_column / 8 + lane / 16);
        Store::copy(output.pack(values[0], values[1]), output.pack(values[2], values[3]),
                    output.pack(values[4], values[5]), output.pack(values[6], values[7]),
                    reinterpret_cast<cute::uint128_t&>(unit));
      }
    }
  }

  BITLANE_DEVICE void copy_rows(const WorkTileInfo& tile, std::uint32_t row_mask, int first_row,
                                int first_column, EpilogueTile& epilogue_tile) const {
    const int unit = arch::lane_index() % kUnitsPerRow;
    const int column = first_column + unit * 8;
    if (!params_.output.contains(tile, column)) return;
    BITLANE_NO_UNROLL
    for (int row = arch::lane_index() / kUnitsPerRow; row < kEpilogueTileRows;
         row += arch::kWarpSize / kUnitsPerRow) {
      if (((row_mask >> row) & 1) != 0) {
        *reinterpret_cast<uint4*>(params_.output.at(tile, first_row + row, column)) =
            epilogue_tile.at(row, unit);
      }
    }
  }

  const Params& params_;
  EpilogueTile (&epilogue_tiles_)[Buffers];
  int first_mma_row_;
};

}  // namespace bitlane::gemm::threadblock
