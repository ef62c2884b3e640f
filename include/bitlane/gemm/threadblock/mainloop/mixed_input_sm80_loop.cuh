#pragma once

#include <cstdint>

#include "bitlane/arch/sm80/warp_mma.cuh"
#include "bitlane/gemm/threadblock/mainloop/weight_tile_reader.cuh"

namespace bitlane::gemm::threadblock {

/// Loads the MMA's B operand with `ldmatrix`. `read` returns the eight rows that start at `row`,
/// for the MMA tiles `mma_k` and `mma_k + 1` along K. `mma_k` must be even.
class OperandBLoader {
 public:
  BITLANE_DEVICE explicit OperandBLoader(arch::SharedTile tile)
      : address_(tile.address(arch::lane_index() % 8, arch::lane_index() / 8)) {}

  [[nodiscard]] BITLANE_DEVICE arch::Matrices read(int row, int mma_k) const {
    return arch::Matrices::load((address_ ^ (mma_k * arch::kMmaKBytes)) +
                                row * arch::kSwizzleBytes);
  }

 private:
  std::uint32_t address_;
};

/// The `mma.sync` inner loop of `MixedInputMainloop`. A warp reuses each activation fragment that
/// it loads for all of its weight row groups. In every pipeline stage, sliced-K partition
/// `partition_k` processes the weight tiles whose index along K is `partition_k` modulo
/// `PartitionsK`.
template <class Element, class Decoder, class Stage, class Accumulator, int Warpgroups,
          int PartitionsK>
class MixedInputSm80Loop {
  static_assert(Stage::kWeightTiles % PartitionsK == 0);

 public:
  static constexpr bool kAlternatesStages = false;

  BITLANE_DEVICE MixedInputSm80Loop(int first_row_group, int partition_k)
      : weight_reader_(first_row_group, partition_k), partition_k_(partition_k) {}

  template <class Storage, class State>
  BITLANE_DEVICE void accumulate(int k_tile_count, Storage& storage, State& stage,
                                 Accumulator& accum) const {
    BITLANE_NO_UNROLL
    for (; k_tile_count > 0; --k_tile_count, stage.advance()) {
      stage.consumer_wait();
      const arch::SharedTile tile(&storage.swizzled_operands[stage.stage_index()]);
      const OperandBLoader operand_b_loader(tile.from_row(partition_k_ * Stage::kTileM));
      BITLANE_UNROLL
      for (int weight_tile = 0; weight_tile < Stage::kWeightTiles; weight_tile += PartitionsK) {
        WeightFragment fragments[Accumulator::kMmaTilesM];
        BITLANE_UNROLL
        for (int mma_m = 0; mma_m < Accumulator::kMmaTilesM; ++mma_m) {
          fragments[mma_m] = weight_reader_.read(storage.unswizzled_operands[stage.stage_index()],
                                                 weight_tile, mma_m);
        }
        BITLANE_UNROLL
        for (int mma_k = 0; mma_k < formats::Fp4WeightTile::kMmaTilesK; mma_k += 2) {
          multiply_mma_k_pair(fragments, operand_b_loader, weight_tile * Stage::kTileM, mma_k,
                              accum);
        }
      }
      stage.empty_barrier().arrive();
    }
  }

 private:
  using WeightFragment = typename WeightTileReader<Stage, Accumulator>::WeightFragment;

  BITLANE_DEVICE static void multiply_mma_k_pair(
      const WeightFragment (&fragments)[Accumulator::kMmaTilesM],
      const OperandBLoader& operand_b_loader, int first_row, int first_mma_k, Accumulator& accum) {
    // This stops the compiler from hoisting all loads of a stage, which would spill registers.
    if (Stage::kTileM > 32) __syncwarp();
    std::uint32_t decoded[2 * Accumulator::kMmaTilesM][4];
    BITLANE_UNROLL
    for (int item = 0; item < 2 * Accumulator::kMmaTilesM; ++item) {
      const WeightFragment& fragment = fragments[item % Accumulator::kMmaTilesM];
      const int mma_k = first_mma_k + item / Accumulator::kMmaTilesM;
      Decoder::decode(fragment.codes.words[mma_k], fragment.scales, mma_k, decoded[item]);
    }
    BITLANE_UNROLL
    for (int row = 0; row < Stage::kTileM; row += 8) {
      const arch::Matrices operand_b = operand_b_loader.read(first_row + row, first_mma_k);
      BITLANE_UNROLL
      for (int item = 0; item < 2 * Accumulator::kMmaTilesM; ++item) {
        arch::multiply_add<arch::WarpMma<Element>>(
            decoded[item], operand_b.words + item / Accumulator::kMmaTilesM * 2,
            accum.values + item % Accumulator::kMmaTilesM * Accumulator::kMmaTileSize + row / 2);
      }
    }
  }

  WeightTileReader<Stage, Accumulator> weight_reader_;
  int partition_k_;
};

}  // namespace bitlane::gemm::threadblock
