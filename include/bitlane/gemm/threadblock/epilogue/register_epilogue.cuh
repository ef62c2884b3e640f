#pragma once

#include <type_traits>

#include "bitlane/arch/fragment.cuh"
#include "bitlane/formats/elements.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

/// A thread's accumulator fragment for one half of a tile's columns.
template <class Accumulator, bool SwapAB>
using HalfAccumulator = arch::Fragment<SwapAB ? Accumulator::kWidth : Accumulator::kWidth / 2>;

/// Adds the bias to the accumulators in registers, and passes them to `Store`.
///
/// With `AppliesActivation`, it also applies the activation, and stores half of the tile's columns
/// at a time. The halves of a gated tile are the gate and up projections, so each thread holds both
/// factors of its outputs.
template <class Store, class Accumulator, bool SwapAB, bool AppliesActivation>
class RegisterEpilogue {
 public:
  using SharedStorage = typename Store::SharedStorage;

  struct Params {
    typename Store::Params store;
    Rows bias;
    int columns;
    bool is_bias_float16;
    bool gated;
    Activation activation;
    producers::GateClamp clamp;
  };

  static Params make_params(const Problem& problem) {
    const EpilogueParams& epilogue_params = problem.epilogue_params;
    return {.store = Store::make_params(problem),
            .bias = epilogue_params.bias,
            .columns = problem.shape.n,
            .is_bias_float16 = epilogue_params.bias_encoding == producers::Encoding::kFloat16,
            .gated = epilogue_params.gated,
            .activation = epilogue_params.activation,
            .clamp = epilogue_params.clamp};
  }

  BITLANE_DEVICE RegisterEpilogue(const Params& params, SharedStorage& storage, int warp)
      : params_(params),
        store_(params.store, storage, warp),
        first_mma_row_(Accumulator::first_mma_row(warp)) {}

  BITLANE_DEVICE void store(const WorkTileInfo& tile, Accumulator& accum) {
    if (!SwapAB && (tile.get_row_mask_bits(first_mma_row_) & 0xFFFFU) == 0) return;
    if constexpr (AppliesActivation) {
      store_activated(tile, accum);
    } else {
      add_bias(tile, tile.part, 0, accum);
      store_.store(tile, 0, accum);
    }
  }

  BITLANE_DEVICE void finish() { store_.finish(); }

 private:
  using HalfFragment = HalfAccumulator<Accumulator, SwapAB>;

  /// Rows that belong to no group (`tile.group < 0`) get no bias.
  template <class Fragment>
  BITLANE_DEVICE void add_bias(const WorkTileInfo& tile, int part, int first_column,
                               Fragment& accum) const {
    if (params_.bias.data == nullptr || tile.group < 0) return;
    first_column += tile.first_column;
    const int lane = arch::get_opaque_lane_index();
    const auto* bias_row =
        params_.bias.template at<std::uint16_t>(tile.group, part * params_.columns + first_column);
    // With `SwapAB`, a lane has one output column in each group of 8 MMA rows. Otherwise it has two
    // in each group of 8 MMA columns.
    constexpr int kLoads = SwapAB ? Fragment::kMmaRows / 8 : Fragment::kWidth / 8;
    BITLANE_UNROLL
    for (int load_index = 0; load_index < kLoads; ++load_index) {
      const int first_index =
          SwapAB ? load_index / 2 * Fragment::kMmaTileSize + load_index % 2 * 2 : load_index * 4;
      const int column = SwapAB ? first_mma_row_ + Fragment::mma_row(first_index, lane)
                                : Fragment::mma_column(first_index, lane);
      std::uint32_t bias_pair = 0;
      if (first_column + column < params_.columns) {
        bias_pair = SwapAB ? bias_row[column] * 0x10001U
                           : *reinterpret_cast<const std::uint32_t*>(bias_row + column);
      }
      const formats::FloatPair bias = params_.is_bias_float16
                                          ? formats::Float16::unpack(bias_pair)
                                          : formats::BFloat16::unpack(bias_pair);
      BITLANE_UNROLL
      for (int offset = 0; offset < (SwapAB ? Fragment::kMmaTileSize : 4);
           offset += SwapAB ? 4 : 2) {
        accum.values[first_index + offset] += bias.first;
        accum.values[first_index + offset + 1] += bias.second;
      }
    }
  }

  BITLANE_DEVICE void store_activated(const WorkTileInfo& tile, const Accumulator& accum) {
    constexpr int kHalfColumns = SwapAB ? Accumulator::kMmaTileStride : HalfFragment::kWidth;
    static_assert(2 * HalfFragment::kSize == Accumulator::kSize);
    HalfFragment first_half;
    HalfFragment second_half;
    BITLANE_UNROLL
    for (int index = 0; index < HalfFragment::kSize; ++index) {
      first_half.values[index] = accum.values[index];
      second_half.values[index] = accum.values[HalfFragment::kSize + index];
    }
    add_bias(tile, tile.part, 0, first_half);
    add_bias(tile, tile.get_part_index(kHalfColumns), params_.gated ? 0 : kHalfColumns,
             second_half);
    if (params_.clamp.is_enabled()) {
      first_half.update([&](float gate) { return params_.clamp.apply_to_gate(gate); });
      second_half.update([&](float up) { return params_.clamp.apply_to_up(up); });
    }

    BITLANE_NO_UNROLL
    for (int column = 0;; column = kHalfColumns, first_half = second_half) {
      producers::with_activation(params_.activation,
                                 [&](auto function) { first_half.update(function); });
      if (params_.gated) {
        BITLANE_UNROLL
        for (int index = 0; index < HalfFragment::kSize; ++index)
          first_half.values[index] *= second_half.values[index];
      }
      store_.store(tile, column, first_half);
      if (params_.gated || column > 0 || tile.first_column + kHalfColumns >= params_.columns)
        return;
    }
  }

  const Params& params_;
  Store store_;
  int first_mma_row_;
};

}  // namespace bitlane::gemm::threadblock
