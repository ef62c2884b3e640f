#pragma once

#include <cstdint>
#include <numeric>

#include "bitlane/arch/fragment.cuh"
#include "bitlane/producers/chunk.h"

namespace bitlane::gemm::threadblock {

/// Stages the accumulators of a CUTLASS main loop in that loop's shared memory, and redistributes
/// them as vectors of `VectorSize` columns, with adjacent vectors in adjacent lanes. If the whole
/// tile does not fit, each row of warps takes a separate pass.
template <class Mma, int VectorSize>
class StagedEpilogue {
  using Warp = typename Mma::Operator;
  static constexpr int kColumns = Mma::Shape::kN;
  static constexpr int kStride = kColumns + 8;  ///< Padded to avoid bank conflicts
  static constexpr bool kTileFitsInSmem =
      sizeof(float) * Mma::Shape::kM * kStride <= sizeof(typename Mma::SharedStorage);
  static constexpr int kRows = kTileFitsInSmem ? Mma::Shape::kM : Warp::Shape::kM;
  static constexpr int kThreads = Mma::WarpCount::kCount * arch::kWarpSize;
  static constexpr int kVectorsPerRow = kColumns / VectorSize;
  static constexpr std::uint32_t kVectorsPerPass = kRows * kVectorsPerRow;
  static constexpr int kInFlight = std::gcd(32 / VectorSize, kVectorsPerPass / kThreads);
  static_assert(Mma::WarpCount::kK == 1 && kVectorsPerPass % kThreads == 0);

 public:
  struct SharedStorage {
    alignas(16) float values[kRows][kStride];
  };

  /// Calls `store(position, vector, load(position))` for every vector of the tile at `tile_origin`.
  /// All lanes of a warp make each call.
  template <class Load, class Store>
  BITLANE_DEVICE static void run(SharedStorage& storage, const typename Mma::FragmentC& accum,
                                 producers::Position tile_origin, Load load, Store store) {
    const int warp = arch::warp_index();
    const int warp_row = warp % Mma::WarpCount::kM * Warp::Shape::kM;
    BITLANE_NO_UNROLL
    for (int pass_row = 0; pass_row < Mma::Shape::kM; pass_row += kRows) {
      __syncthreads();
      if (warp_row / kRows == pass_row / kRows) {
        write_accumulators(accum, storage.values[warp_row % kRows],
                           warp / Mma::WarpCount::kM * Warp::Shape::kN);
      }
      __syncthreads();
      store_vectors(storage, {tile_origin.row + pass_row, tile_origin.column}, load, store);
    }
  }

 private:
  /// Permutes the groups of four within every 16 columns, so that adjacent vectors start in
  /// different banks.
  BITLANE_DEVICE static std::uint32_t swizzle_column(std::uint32_t column) {
    return column ^ (column / 32 % 4 * 4);
  }

  /// `accum` holds the warp's 16x8 MMA tiles in column-major order: M varies fastest.
  BITLANE_DEVICE static void write_accumulators(const typename Mma::FragmentC& accum,
                                                float* first_row, int first_column) {
    using MmaTile = arch::Fragment<8>;
    constexpr int kMmaTilesM = Warp::Shape::kM / MmaTile::kMmaRows;
    BITLANE_UNROLL
    for (int index = 0; index < Mma::FragmentC::kElements; index += 2) {
      const int mma_tile = index / MmaTile::kSize;
      const int row =
          mma_tile % kMmaTilesM * MmaTile::kMmaRows + MmaTile::mma_row(index % MmaTile::kSize);
      const int column =
          first_column + mma_tile / kMmaTilesM * MmaTile::kWidth + MmaTile::mma_column(0);
      *reinterpret_cast<float2*>(first_row + row * kStride + swizzle_column(column)) = {
          accum[index], accum[index + 1]};
    }
  }

  template <class Load, class Store>
  BITLANE_DEVICE static void store_vectors(const SharedStorage& storage,
                                           producers::Position tile_origin, Load load,
                                           Store store) {
    BITLANE_NO_UNROLL
    for (std::uint32_t first_vector = threadIdx.x; first_vector < kVectorsPerPass;
         first_vector += kInFlight * kThreads) {
      producers::Position positions[kInFlight];
      alignas(16) producers::FloatVector<VectorSize> vectors[kInFlight];
      decltype(load(tile_origin)) loaded[kInFlight];
      BITLANE_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const std::uint32_t row = (first_vector + item * kThreads) / kVectorsPerRow;
        const std::uint32_t column = (first_vector + item * kThreads) % kVectorsPerRow * VectorSize;
        positions[item] = {tile_origin.row + row, tile_origin.column + column};
        loaded[item] = load(positions[item]);
        BITLANE_UNROLL
        for (int element_offset = 0; element_offset < VectorSize; element_offset += 4) {
          *reinterpret_cast<float4*>(&vectors[item][element_offset]) =
              *reinterpret_cast<const float4*>(
                  &storage.values[row][swizzle_column(column + element_offset)]);
        }
      }
      BITLANE_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        store(positions[item], vectors[item], loaded[item]);
      }
    }
  }
};

}  // namespace bitlane::gemm::threadblock
