#pragma once

#include <cstdint>

#include "bitlane/arch/sm90/warpgroup_mma.cuh"
#include "bitlane/core/integers.h"
#include "bitlane/gemm/threadblock/mainloop/weight_tile_reader.cuh"

namespace bitlane::gemm::threadblock {

/// The wgmma inner loop of `MixedInputMainloop`. wgmma can read its 64-row A operand from
/// registers.
///
/// The loop works in batches of `kBatchMmaTilesK` MMA tiles along K of one weight row group. The
/// registers are double-buffered: one batch is decoded while the tensor cores multiply the previous
/// one. Sliced-K partition `partition_k` processes the pipeline stages whose index is `partition_k`
/// modulo `PartitionsK`.
template <class Element, class Decoder, class Stage, class Accumulator, int Warpgroups,
          int PartitionsK>
class MixedInputSm90Loop {
 public:
  static constexpr bool kAlternatesStages = true;

  BITLANE_DEVICE MixedInputSm90Loop(int first_row_group, int partition_k)
      : weight_reader_(first_row_group, 0), partition_k_(partition_k) {}

  template <class Storage, class State>
  BITLANE_DEVICE void accumulate(int k_tile_count, Storage& storage, State& stage,
                                 Accumulator& accum) const {
    const int stage_offset =
        (partition_k_ + PartitionsK - stage.stage_index() % PartitionsK) % PartitionsK;
    State partition_stage = stage;
    partition_stage.advance(stage_offset);
    stage.skip(k_tile_count);
    // The shuffle tells the compiler that the branch is warp-uniform.
    const int partition_k_tile_count =
        arch::shuffle_index(ceil_div(k_tile_count - stage_offset, PartitionsK), 0);
    if (PartitionsK == 1 || partition_k_tile_count > 0)
      accumulate_partition(partition_k_tile_count, storage, partition_stage, accum);
  }

 private:
  using WeightTile = formats::Fp4WeightTile;
  using WeightFragment = typename WeightTileReader<Stage, Accumulator>::WeightFragment;

  static constexpr int kFragmentsPerStage = Stage::kWeightTiles * Accumulator::kMmaTilesM;
  /// The compiler allocates separate registers to each MMA tile of a stage, unless the batches are
  /// small.
  static constexpr bool kIsRegisterLimited =
      Warpgroups == 4 && 16 * kFragmentsPerStage + Accumulator::kSize > 48;
  static constexpr int kBatches = kFragmentsPerStage * (kIsRegisterLimited ? 2 : 1);
  static constexpr int kBatchMmaTilesK = WeightTile::kMmaTilesK * kFragmentsPerStage / kBatches;
  static_assert(kBatches % 2 == 0);

  template <class Storage, class State>
  BITLANE_DEVICE void accumulate_partition(int k_tile_count, Storage& storage, State& stage,
                                           Accumulator& accum) const {
    std::uint32_t decoded[2][kBatchMmaTilesK][4];
    const auto fetch_first_fragment = [&] {
      stage.consumer_wait();
      return weight_reader_.read(storage.unswizzled_operands[stage.stage_index()], 0, 0);
    };
    int previous_stage_index = -1;  // The stage that the in-flight batch reads
    WeightFragment next_fragment = fetch_first_fragment();
    arch::fence_operands(accum.values);
    BITLANE_NO_UNROLL
    do {
      const arch::SharedTile activation_tile(&storage.swizzled_operands[stage.stage_index()]);
      const int stage_index = stage.stage_index();
      stage.advance(PartitionsK);
      WeightFragment fragment;
      BITLANE_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        const int fragment_index = batch * kBatchMmaTilesK / WeightTile::kMmaTilesK;
        const int first_mma_k = batch * kBatchMmaTilesK % WeightTile::kMmaTilesK;
        if (first_mma_k == 0) {
          fragment = next_fragment;
          if (fragment_index + 1 < kFragmentsPerStage) {
            next_fragment = weight_reader_.read(storage.unswizzled_operands[stage_index],
                                                (fragment_index + 1) / Accumulator::kMmaTilesM,
                                                (fragment_index + 1) % Accumulator::kMmaTilesM);
          }
        }
        BITLANE_UNROLL
        for (int mma_k = first_mma_k; mma_k < first_mma_k + kBatchMmaTilesK; ++mma_k) {
          Decoder::decode(fragment.codes.words[mma_k], fragment.scales, mma_k,
                          decoded[batch % 2][mma_k - first_mma_k]);
        }
        arch::RegisterMma<Element, Stage::kTileM>::start(
            decoded[batch % 2],
            activation_tile.from_row(fragment_index / Accumulator::kMmaTilesM * Stage::kTileM),
            first_mma_k,
            accum.values + fragment_index % Accumulator::kMmaTilesM * Accumulator::kMmaTileSize);
        if (batch == kBatches - 1 && --k_tile_count > 0) next_fragment = fetch_first_fragment();
        cute::warpgroup_wait<1>();
        if (batch == 0 && previous_stage_index >= 0)
          storage.stage_pipeline.empty_barrier[previous_stage_index].arrive();
      }
      previous_stage_index = stage_index;
    } while (k_tile_count > 0);
    cute::warpgroup_wait<0>();
    arch::fence_operands(accum.values);
    storage.stage_pipeline.empty_barrier[previous_stage_index].arrive();
  }

  WeightTileReader<Stage, Accumulator> weight_reader_;
  int partition_k_;
};

}  // namespace bitlane::gemm::threadblock
