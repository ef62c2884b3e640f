// Stores that quantize 128 columns of accumulators to block FP8, as `producers::Fp8BlockSink` does
// for chunks. Accumulators beyond the last column are zero, so they do not affect any scale.
#pragma once

#include <cstdint>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/arch/fragment.cuh"
#include "bitlane/formats/fp8_block.h"
#include "bitlane/gemm/threadblock/epilogue/direct_store.cuh"

namespace bitlane::gemm::threadblock {

struct Fp8BlockOutput {
  TileOutput<formats::E4M3> codes;
  Rows scales;

  static Fp8BlockOutput make(const Problem& problem) {
    return {TileOutput<formats::E4M3>::make(problem), problem.epilogue_params.output.scales.rows};
  }

  /// Returns the scale for `amax` of the block that starts at `column` of `row`, and writes it if
  /// `predicate` is true.
  [[nodiscard]] BITLANE_DEVICE arch::Divisor compute_and_store_scale(const WorkTileInfo& tile,
                                                                     int row, int column,
                                                                     float amax,
                                                                     bool predicate) const {
    const float scale = formats::Fp8Block::compute_scale(amax);
    const int block =
        (tile.part * codes.columns + tile.first_column + column) / formats::Fp8Block::kSize;
    if (predicate) *scales.at<float>(tile.first_row + row, block) = scale;
    return arch::Divisor(scale);
  }
};

template <class Accumulator, int Warps, bool SwapAB>
class Fp8BlockStore;

/// Without `SwapAB`, four adjacent lanes hold each scale block.
template <class Accumulator, int Warps>
class Fp8BlockStore<Accumulator, Warps, false> {
  static_assert(Accumulator::kWidth == formats::Fp8Block::kSize && Accumulator::kMmaTilesM == 1);

 public:
  using Params = Fp8BlockOutput;
  struct SharedStorage {};

  static Params make_params(const Problem& problem) { return Params::make(problem); }

  BITLANE_DEVICE Fp8BlockStore(const Params& output, SharedStorage& /*storage*/, int warp)
      : output_(output), first_mma_row_(Accumulator::first_mma_row(warp)) {}

  BITLANE_DEVICE void store(const WorkTileInfo& tile, int first_column,
                            const Accumulator& accum) const {
    const int lane = arch::lane_index();
    const int column = first_column + (lane & 1) * 8 + (lane & 2) * 8;
    const int remaining_columns = output_.codes.columns - tile.first_column - column;
    BITLANE_UNROLL
    for (int first_index = 0; first_index < 4; first_index += 2) {
      const int row = first_mma_row_ + Accumulator::mma_row(first_index);
      const bool predicate =
          ((tile.get_row_mask_bits(first_mma_row_) >> Accumulator::mma_row(first_index)) & 1) != 0;
      const arch::Divisor scale = output_.compute_and_store_scale(
          tile, row, first_column, compute_row_amax(accum.values + first_index),
          predicate && lane % 4 == 0);
      auto* const codes = reinterpret_cast<uint2*>(output_.codes.at(tile, row, column));
      BITLANE_UNROLL
      for (int mma_column = 0; mma_column < Accumulator::kWidth; mma_column += 32) {
        const uint2 packed_codes =
            quantize_and_transpose(accum.values + first_index + mma_column / 2, scale);
        if (predicate && mma_column < remaining_columns) codes[mma_column / 8] = packed_codes;
      }
    }
  }

  BITLANE_DEVICE void finish() const {}

 private:
  /// Returns the amax of the MMA row whose first accumulator element is at `row_values`.
  BITLANE_DEVICE static float compute_row_amax(const float* row_values) {
    float partial_amax[2] = {};
    BITLANE_UNROLL
    for (int index = 0; index < Accumulator::kSize; index += 4) {
      partial_amax[0] = arch::max_or_nan(partial_amax[0], fabsf(row_values[index]));
      partial_amax[1] = arch::max_or_nan(partial_amax[1], fabsf(row_values[index + 1]));
    }
    return arch::reduce_lanes<4>(arch::max_or_nan(partial_amax[0], partial_amax[1]),
                                 arch::max_or_nan);
  }

  /// Quantizes this lane's pairs in four adjacent MMA tiles of one row, and transposes the codes
  /// among the row's four lanes. Each lane gets the eight codes of one MMA tile, so together they
  /// write a whole 32-byte sector.
  BITLANE_DEVICE static uint2 quantize_and_transpose(const float* row_values,
                                                     const arch::Divisor& scale) {
    const int lane = arch::lane_index();
    const auto quantize_pair = [&](int mma_n) -> std::uint32_t {
      return formats::E4M3::pack(scale.divide(row_values[4 * mma_n]),
                                 scale.divide(row_values[4 * mma_n + 1]));
    };
    const auto gather_half_tile = [&](int even_mma_n) {
      const std::uint32_t local_codes = quantize_pair(even_mma_n) | quantize_pair(even_mma_n + 1)
                                                                        << 16;
      return arch::byte_permute(local_codes, __shfl_xor_sync(arch::kAllLanes, local_codes, 1),
                                lane % 2 == 0 ? 0x5410 : 0x3276);
    };
    const std::uint32_t low_codes = gather_half_tile(0);
    const std::uint32_t high_codes = gather_half_tile(2);
    const bool is_low_lane_pair = (lane & 2) == 0;
    const std::uint32_t received =
        __shfl_xor_sync(arch::kAllLanes, is_low_lane_pair ? high_codes : low_codes, 2);
    return is_low_lane_pair ? uint2{low_codes, received} : uint2{received, high_codes};
  }

  const Params& output_;
  int first_mma_row_;
};

/// With `SwapAB`, each scale block spans all warps, so its amax is reduced through shared memory.
template <class Accumulator, int Warps>
class Fp8BlockStore<Accumulator, Warps, true> {
  static_assert(Warps * Accumulator::kMmaRows == formats::Fp8Block::kSize &&
                Accumulator::kMmaTilesM == 1);
  using CodeStore = DirectStore<formats::E4M3, Accumulator>;

 public:
  using Params = Fp8BlockOutput;

  /// `amax` is double-buffered, so that each call of `store` needs only one barrier.
  struct SharedStorage {
    float amax[2][Warps][Accumulator::kWidth + 1];  ///< Padded to avoid bank conflicts
    typename CodeStore::SharedStorage codes;
  };

  static Params make_params(const Problem& problem) { return Params::make(problem); }

  BITLANE_DEVICE Fp8BlockStore(const Params& output, SharedStorage& storage, int warp)
      : output_(output),
        storage_(storage),
        code_store_(output.codes, storage.codes, warp),
        warp_(warp) {}

  BITLANE_DEVICE void store(const WorkTileInfo& tile, int first_column, Accumulator accum) {
    auto& amax_buffer = storage_.amax[buffer_index_ ^= 1];
    const int lane = arch::get_opaque_lane_index();
    const int lane_group = lane / 4;
    for_each_row(tile, lane, accum, [&](int row, float& first_value, float& second_value) {
      const float amax =
          reduce_max_over_mma_rows(arch::max_or_nan(fabsf(first_value), fabsf(second_value)));
      if (lane_group == 0) amax_buffer[warp_][row] = amax;
    });
    arch::sync_threads(arch::NamedBarrier::kEpilogue, Warps * arch::kWarpSize);
    for_each_row(tile, lane, accum, [&](int row, float& first_value, float& second_value) {
      const bool predicate =
          warp_ == 0 && lane_group == 0 && (tile.get_row_mask_bits(row) & 1) != 0;
      const arch::Divisor scale = output_.compute_and_store_scale(
          tile, row, first_column, reduce_max_over_mma_rows(amax_buffer[lane_group][row]),
          predicate);
      first_value = scale.divide(first_value);
      second_value = scale.divide(second_value);
    });
    code_store_.store(tile, first_column, accum);
  }

  BITLANE_DEVICE void finish() const {}

 private:
  /// Returns the maximum of `value` over the eight lanes that hold the same output rows.
  BITLANE_DEVICE static float reduce_max_over_mma_rows(float value) {
    BITLANE_UNROLL
    for (int distance = 4; distance < arch::kWarpSize; distance *= 2) {
      value = arch::max_or_nan(value, __shfl_xor_sync(arch::kAllLanes, value, distance));
    }
    return value;
  }

  /// Calls `visit(row, first_value, second_value)` with this thread's two elements of each of its
  /// output rows. Skips the 8-row groups in which the row mask of `tile` selects no row.
  template <class Visit>
  BITLANE_DEVICE static void for_each_row(const WorkTileInfo& tile, int lane, Accumulator& accum,
                                          Visit visit) {
    BITLANE_UNROLL
    for (int first_index = 0; first_index < Accumulator::kSize; first_index += 4) {
      if ((tile.get_row_mask_bits(first_index * 2) & 0xFFU) == 0) continue;
      visit(Accumulator::mma_column(first_index, lane), accum.values[first_index],
            accum.values[first_index + 2]);
      visit(Accumulator::mma_column(first_index + 1, lane), accum.values[first_index + 1],
            accum.values[first_index + 3]);
    }
  }

  const Params& output_;
  SharedStorage& storage_;
  CodeStore code_store_;
  int warp_;
  int buffer_index_ = 0;
};

}  // namespace bitlane::gemm::threadblock
