#pragma once

#include <cstdint>
#include <cute/arch/util.hpp>

#include "bitlane/arch/tensor_map.h"
#include "bitlane/core/macros.h"

namespace bitlane::arch {

/// The K extent of one MMA instruction, in bytes.
inline constexpr int kMmaKBytes = 32;

/// A K-major tile of swizzled rows in shared memory, as wgmma and ldmatrix read it.
class SharedTile {
 public:
  SharedTile() = default;
  BITLANE_DEVICE explicit SharedTile(const void* tile)
      : base_unit_((cute::cast_smem_ptr_to_uint(tile) & kCtaOffsetMask) / kUnitBytes) {}

  /// Returns the subtile that starts at `mma_row`, which must be a multiple of 8.
  [[nodiscard]] BITLANE_DEVICE SharedTile from_row(int mma_row) const {
    SharedTile subtile = *this;
    subtile.base_unit_ += mma_row * (kSwizzleBytes / kUnitBytes);
    return subtile;
  }

  /// Returns the wgmma matrix descriptor of the MMA tile at byte offset `k_bytes` in each row.
  [[nodiscard]] BITLANE_DEVICE std::uint64_t descriptor(int k_bytes) const {
    constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
    constexpr std::uint64_t kStrideByteOffset = std::uint64_t{kSwizzleAlignment / kUnitBytes} << 32;
    return kSwizzle128 | kStrideByteOffset | (base_unit_ + k_bytes / kUnitBytes);
  }

  /// Returns the shared-memory address of the 16-byte unit with index `unit` in row `mma_row`.
  /// XORing the address with a multiple of 16 below 128 selects another unit of the same row.
  [[nodiscard]] BITLANE_DEVICE std::uint32_t address(int mma_row, int unit) const {
    return base_unit_ * kUnitBytes + mma_row * kSwizzleBytes + (unit ^ (mma_row & 7)) * kUnitBytes;
  }

 private:
  static constexpr int kUnitBytes = 16;
  /// Masks off the upper address bits, which identify the CTA within a cluster.
  static constexpr std::uint32_t kCtaOffsetMask = 0x3FFFF;
  std::uint32_t base_unit_;
};

}  // namespace bitlane::arch
