#pragma once

#include "bitlane/arch/fragment.cuh"
#include "bitlane/formats/fp4_weight_tile.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// The main loop for 4-bit weights. Warps decode the weights in registers, directly into the MMA's
/// A operand. The activations are its B operand, whose N extent is variable. Each warp processes
/// adjacent 16-row groups of the weights, or with `SpansBothHalves` the same row group in each half
/// of the tile.
///
/// For small M, decoding needs four warps on each warp scheduler, so a tile with a small N uses
/// sliced-K: `LoopTemplate` divides K among `PartitionsK` partitions.
template <template <class, class, class, class, int, int> class LoopTemplate, class Element,
          class ElementFormat, class Stage, int Warpgroups, int PartitionsK, bool SpansBothHalves>
class MixedInputMainloop {
  using Decoder = formats::WeightTileDecoder<Element, ElementFormat>;

 public:
  static constexpr int kPartitionsK = PartitionsK;
  static constexpr int kWarps = 4 * Warpgroups / PartitionsK;  ///< Warps per sliced-K partition
  using Accumulator = arch::Fragment<Stage::kTileM, Stage::kTileN / kWarps / arch::kMmaM,
                                     SpansBothHalves ? Stage::kTileN / 2 : arch::kMmaM>;
  using Loop = LoopTemplate<Element, Decoder, Stage, Accumulator, Warpgroups, PartitionsK>;
  static constexpr bool kAlternatesStages = Loop::kAlternatesStages;
  static constexpr bool kMayBeIdle = false;

  struct Params {
    const float* a_global_scale;
    const float* b_global_scales;
    int parts;
  };

  static Params make_params(const Problem& problem) {
    const MixedInputOperands& operands = problem.mixed_input;
    return {operands.a.global_scale, operands.b_global_scales, problem.shape.parts};
  }

  BITLANE_DEVICE MixedInputMainloop(const Params& params, int warp)
      : params_(params),
        first_mma_row_(Accumulator::first_mma_row(warp % kWarps)),
        loop_(first_mma_row_ / arch::kMmaM, warp / kWarps) {}

  template <class Storage, class State>
  BITLANE_DEVICE void run(const WorkTileInfo& tile, int k_tile_count, Storage& storage,
                          State& stage, Accumulator& accum) const {
    const auto load_scale = [](const float* scales, int index) {
      return scales != nullptr ? scales[index] : 1.0F;
    };
    const float a_scale = load_scale(params_.a_global_scale, 0);
    float b_scales[SpansBothHalves ? 2 : 1];
    BITLANE_UNROLL
    for (int mma_m = 0; mma_m < (SpansBothHalves ? 2 : 1); ++mma_m) {
      const int part = tile.get_part_index(first_mma_row_ + mma_m * Accumulator::kMmaTileStride);
      b_scales[mma_m] = load_scale(params_.b_global_scales, tile.group * params_.parts + part);
    }
    loop_.accumulate(k_tile_count, storage, stage, accum);
    BITLANE_UNROLL
    for (int index = 0; index < Accumulator::kSize; ++index) {
      accum.values[index] *= Decoder::kRescaleFactor *
                             b_scales[SpansBothHalves ? index / Accumulator::kMmaTileSize : 0] *
                             a_scale;
    }
  }

 private:
  const Params& params_;
  int first_mma_row_;
  Loop loop_;
};

}  // namespace bitlane::gemm::threadblock
