#pragma once

#include <cstdint>

#include "bitlane/arch/barrier.cuh"
#include "bitlane/arch/copy.cuh"
#include "bitlane/arch/tensor_map.h"
#include "bitlane/gemm/problem.h"
#include "bitlane/gemm/threadblock/load/row_partition.cuh"
#include "bitlane/gemm/threadblock/scheduler/work_tile.cuh"

namespace bitlane::gemm::threadblock {

struct GatheredRows {
  /// The row of `a` for each GEMM row, or null if the rows are consecutive.
  const std::int32_t* source_rows;
  int first_row;  ///< If `source_rows` is null, the GEMM row at which `bytes` starts.
  Rows bytes;
  int row_bytes;

  static GatheredRows make(const Problem& problem, int element_bytes) {
    return {problem.row_sources,
            problem.shape.first_row,
            {problem.a.data, problem.a.stride * element_bytes},
            problem.shape.k * element_bytes};
  }
};

/// Gathers arbitrary rows of `a` into a stage, for one work tile, in the layout that TMA would
/// write: `Segments` swizzled tiles of `TileRows` rows by 128 bytes, zero-filled past K. Rows
/// outside the tile's group hold unspecified data. Each lane in a lane group of `RowPartition`
/// copies 16 bytes of a row.
template <int TileRows, int Segments>
class RowGatherer {
  using Partition = RowPartition<TileRows>;

 public:
  static constexpr int kArrivals = Partition::kWarps * arch::kWarpSize;

  BITLANE_DEVICE RowGatherer(const GatheredRows& rows, const WorkTileInfo& tile, int warp_rank)
      : rows_(rows),
        partition_{warp_rank},
        warp_remaining_rows_(tile.row_count - partition_.get_warp_first_row()) {
    const int first_gemm_row = tile.first_row + partition_.get_first_row();
    const int remaining_rows = arch::make_opaque(tile.row_count - partition_.get_first_row());
    if (rows.source_rows != nullptr) {
      const std::int32_t* source_rows = rows.source_rows + first_gemm_row;
      BITLANE_UNROLL
      for (int index = 0; index < Partition::kRowsPerLaneGroup; ++index) {
        source_rows_[index] = Partition::get_row_offset(index) < remaining_rows
                                  ? source_rows[Partition::get_row_offset(index)]
                                  : 0;
      }
    } else {
      BITLANE_UNROLL
      for (int index = 0; index < Partition::kRowsPerLaneGroup; ++index) {
        source_rows_[index] = first_gemm_row - rows.first_row +
                              min(Partition::get_row_offset(index), remaining_rows - 1);
      }
    }
  }

  /// Returns the row of `a` for this lane group's `index`-th row. For a row outside the tile's
  /// group, it returns an arbitrary valid row.
  [[nodiscard]] BITLANE_DEVICE std::uint32_t get_source_row(int index) const {
    return source_rows_[index];
  }

  BITLANE_DEVICE void load(void* stage, int k_tile, arch::Barrier& full_barrier) const {
    const int first_byte =
        k_tile * Segments * arch::kSwizzleBytes + Partition::get_lane_in_group() * 16;
    const Rows source{arch::make_opaque_address(rows_.bytes.at<char>(0, first_byte)),
                      rows_.bytes.stride};
    const std::uint32_t smem_base =
        cute::cast_smem_ptr_to_uint(stage) + partition_.get_first_row() * arch::kSwizzleBytes +
        (Partition::get_lane_in_group() ^ (partition_.get_first_row() & 7)) * 16;
    BITLANE_UNROLL
    for (int index = 0; index < Partition::kRowsPerLaneGroup; ++index) {
      const int row_offset = Partition::get_row_offset(index);
      if (index % 8 == 0 && row_offset >= warp_remaining_rows_) break;
      const char* row_address = source.at<char>(source_rows_[index], 0);
      const std::uint32_t smem_address =
          (smem_base ^ (row_offset % 8 * 16)) + row_offset * arch::kSwizzleBytes;
      BITLANE_UNROLL
      for (int byte_offset = 0; byte_offset < Segments * arch::kSwizzleBytes;
           byte_offset += arch::kSwizzleBytes) {
        arch::cp_async_zfill(smem_address + byte_offset * TileRows, row_address + byte_offset,
                             first_byte + byte_offset < rows_.row_bytes);
      }
    }
    full_barrier.arrive_after_cp_async();
  }

 private:
  const GatheredRows& rows_;
  Partition partition_;
  int warp_remaining_rows_;  ///< `tile.row_count` minus the index of this warp's first row.
  std::uint32_t source_rows_[Partition::kRowsPerLaneGroup];
};

}  // namespace bitlane::gemm::threadblock
