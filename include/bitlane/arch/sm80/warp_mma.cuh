// Warp-level MMA with `mma.sync`, which is available from SM80 on.
#pragma once

#include <cstdint>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>
#include <type_traits>

#include "bitlane/arch/fragment.cuh"
#include "bitlane/arch/shared_tile.cuh"
#include "bitlane/formats/elements.h"

namespace bitlane::arch {

/// The result of `ldmatrix.x4`: four matrices of 8 rows by 16 bytes. Lanes 8 m to 8 m + 7 supply
/// the row addresses of matrix m, and lane 4 g + t receives word t of row g of each matrix.
struct Matrices {
  std::uint32_t words[4];

  BITLANE_DEVICE static Matrices load(std::uint32_t row_address) {
    Matrices loaded;
    auto& [first, second, third, fourth] = loaded.words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
                 : "r"(row_address)
                 : "memory");
    return loaded;
  }
};

/// Issues one MMA instruction: accum (16x8) += operand_a * operand_b.
template <class Instruction>
BITLANE_DEVICE void multiply_add(const std::uint32_t (&operand_a)[4],
                                 const std::uint32_t* operand_b, float* accum) {
  Instruction::fma(accum[0], accum[1], accum[2], accum[3], operand_a[0], operand_a[1], operand_a[2],
                   operand_a[3], operand_b[0], operand_b[1], accum[0], accum[1], accum[2],
                   accum[3]);
}

template <class Element>
using WarpMma =
    std::conditional_t<std::is_same_v<Element, formats::Float16>,
                       cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;

/// The `mma.sync` counterpart of `WarpgroupMma` for E4M3. `operand_a` starts at the warp's own
/// rows. On GPUs without FP8 MMA instructions, the codes are widened to fp16. All `MmaTilesM` tiles
/// share one load of operand B.
template <int Width, int MmaTilesM>
class Fp8WarpMma {
  using E4M3 = formats::E4M3;
#if __CUDA_ARCH__ >= 890
  static constexpr bool kWidens = false;
#else
  static constexpr bool kWidens = true;
#endif

 public:
  using FragmentC = Fragment<Width, MmaTilesM, kBlockwiseMmaTileStride>;
  static_assert(Width % 16 == 0);
  static constexpr bool kAsynchronous = false;
  /// The factor by which the caller must multiply the accumulators.
  static constexpr float kRescaleFactor =
      kWidens ? E4M3::kWidenedRescaleFactor * E4M3::kWidenedRescaleFactor : 1;

  BITLANE_DEVICE static void start(SharedTile operand_a, SharedTile operand_b, FragmentC& accum) {
    const int lane = lane_index();
    const std::uint32_t address_a = operand_a.address(lane % 16, lane / 16);
    const std::uint32_t address_b = operand_b.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    accum.fill(0);
    BITLANE_NO_UNROLL
    for (int first_byte = 0; first_byte < kSwizzleBytes; first_byte += kUnrollK * kMmaKBytes) {
      FragmentLoader<true> fragments_a[MmaTilesM];
      FragmentLoader<false> fragments_b[Width / 16];
      BITLANE_UNROLL
      for (int mma_k = 0; mma_k < kUnrollK; ++mma_k) {
        const int byte = first_byte + mma_k * kMmaKBytes;
        BITLANE_UNROLL
        for (int mma_m = 0; mma_m < MmaTilesM; ++mma_m) {
          fragments_a[mma_m].read(address_a ^ byte, mma_m * FragmentC::kMmaTileStride, mma_k);
        }
        BITLANE_UNROLL
        for (int row_b = 0; row_b < Width; row_b += 16) {
          FragmentLoader<false>& fragment_b = fragments_b[row_b / 16];
          fragment_b.read(address_b ^ byte, row_b, mma_k);
          BITLANE_UNROLL
          for (int mma_m = 0; mma_m < MmaTilesM; ++mma_m) {
            float* tile_accum = accum.values + mma_m * FragmentC::kMmaTileSize + row_b / 2;
            multiply(fragments_a[mma_m].words, fragment_b.words, tile_accum);
            multiply(fragments_a[mma_m].words, fragment_b.words + 2, tile_accum + 4);
          }
        }
      }
    }
  }

  BITLANE_DEVICE static void finish(FragmentC& /*accum*/) {}

 private:
  /// The number of MMA tiles along K per iteration of the outer loop. The compiler issues all loads
  /// of an iteration at once, and a `Width` above 16 leaves too few registers for more than one.
  static constexpr int kUnrollK = Width <= 16 ? kSwizzleBytes / kMmaKBytes : 1;

  /// Loads 16 rows of one MMA tile along K, of which each thread holds two. If `InterleavedRows`,
  /// consecutive `words` alternate between the two rows; otherwise each row has two adjacent words.
  /// Widening turns a NaN into a finite value, so the last MMA tile of an iteration reinserts a NaN
  /// in the same row. `Widens` is a template parameter so that `if constexpr` does not instantiate
  /// the discarded branch.
  template <bool InterleavedRows, bool Widens = kWidens>
  struct FragmentLoader {
    std::conditional_t<Widens, E4M3::Widened, std::uint32_t> words[4];
    E4M3::NanDetector nan_detectors[2];

    BITLANE_DEVICE void read(std::uint32_t address, int first_row, int mma_k) {
      const Matrices loaded = Matrices::load(address + first_row * kSwizzleBytes);
      BITLANE_UNROLL
      for (int word = 0; word < 4; ++word) {
        if constexpr (Widens) {
          E4M3::NanDetector& nan_detector = nan_detectors[InterleavedRows ? word % 2 : word / 2];
          nan_detector.update(loaded.words[word]);
          words[word] = E4M3::widen_to_float16(loaded.words[word]);
          const bool is_last =
              mma_k == kUnrollK - 1 && (InterleavedRows ? word / 2 : word % 2) == 1;
          if (is_last && nan_detector.has_nan())
            words[word].pairs[1] = formats::Float16::Software::kNan;
        } else {
          words[word] = loaded.words[word];
        }
      }
    }
  };

  BITLANE_DEVICE static void multiply(const std::uint32_t (&operand_a)[4],
                                      const std::uint32_t* operand_b, float* accum) {
    multiply_add<cute::SM89_16x8x32_F32E4M3E4M3F32_TN>(operand_a, operand_b, accum);
  }

  /// Multiplies widened operands. Both permute the four codes of a word along K in the same way, so
  /// the dot product is unchanged.
  BITLANE_DEVICE static void multiply(const E4M3::Widened (&operand_a)[4],
                                      const E4M3::Widened* operand_b, float* accum) {
    BITLANE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const E4M3::Widened& upper = operand_a[2 * half];
      const E4M3::Widened& lower = operand_a[2 * half + 1];
      multiply_add<WarpMma<formats::Float16>>(
          {upper.pairs[0], lower.pairs[0], upper.pairs[1], lower.pairs[1]}, operand_b[half].pairs,
          accum);
    }
  }
};

}  // namespace bitlane::arch
