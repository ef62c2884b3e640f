#pragma once

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "bitlane/arch/fragment.cuh"
#include "bitlane/arch/shared_tile.cuh"
#include "bitlane/arch/tensor_map.h"
#include "bitlane/formats/cutlass_types.cuh"

namespace bitlane::arch {

/// Prevents the compiler from moving accesses to `values` into or out of an asynchronous wgmma
/// section.
template <class Value, int Count>
BITLANE_DEVICE void fence_operands(Value (&values)[Count]) {
  BITLANE_UNROLL
  for (Value& value : values) cute::warpgroup_fence_operand(value);
}

template <class Element, int Width>
using InstructionShape =
    cute::Shape<cute::_64, cute::Int<Width>, cute::Int<kMmaKBytes / sizeof(Element)>>;

/// wgmma with both operands in shared memory: accum = operand_a (64 rows) * operand_b (`Width`
/// rows) over one swizzled row of K (`kSwizzleBytes` bytes).
template <class Element, int Width>
class WarpgroupMma {
 public:
  using FragmentC = Fragment<Width>;
  static constexpr bool kAsynchronous = true;
  /// The factor by which the caller must multiply the accumulators.
  static constexpr float kRescaleFactor = 1;

  /// Issues the MMAs. Both operands and `accum` remain in use until `finish` returns.
  BITLANE_DEVICE static void start(SharedTile operand_a, SharedTile operand_b, FragmentC& accum) {
    fence_operands(accum.values);
    cute::warpgroup_arrive();
    BITLANE_UNROLL
    for (int mma_k = 0; mma_k < kSwizzleBytes / kMmaKBytes; ++mma_k) {
      issue(operand_a, operand_b, mma_k, accum, std::make_index_sequence<FragmentC::kSize>());
    }
    cute::warpgroup_commit_batch();
  }

  BITLANE_DEVICE static void finish(FragmentC& accum) {
    cute::warpgroup_wait<0>();
    fence_operands(accum.values);
  }

 private:
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float,
                                                         InstructionShape<Element, Width>>());

  template <std::size_t... Index>
  BITLANE_DEVICE static void issue(SharedTile operand_a, SharedTile operand_b, int mma_k,
                                   FragmentC& accum,
                                   std::index_sequence<Index...> /*accumulators*/) {
    const auto scale_out =
        mma_k == 0 ? cute::SM90::GMMA::ScaleOut::Zero : cute::SM90::GMMA::ScaleOut::One;
    const int k_bytes = mma_k * kMmaKBytes;
    Atom::fma(operand_a.descriptor(k_bytes), operand_b.descriptor(k_bytes), accum.values[Index]...,
              scale_out);
  }
};

/// wgmma for 16-bit elements, with operand A in registers: accum += operand_a (64 rows) * operand_b
/// (`Width` rows).
template <class Element, int Width>
class RegisterMma {
 public:
  /// Issues one wgmma for each of the `MmaTilesK` tiles of `operand_a`, as one commit group.
  /// `operand_b` is read starting at MMA tile `first_mma_k` along K.
  template <int MmaTilesK>
  BITLANE_DEVICE static void start(std::uint32_t (&operand_a)[MmaTilesK][4], SharedTile operand_b,
                                   int first_mma_k, float* accum) {
    BITLANE_UNROLL
    for (auto& fragment_a : operand_a) fence_operands(fragment_a);
    cute::warpgroup_arrive();
    BITLANE_UNROLL
    for (int mma_k = 0; mma_k < MmaTilesK; ++mma_k) {
      issue(operand_a[mma_k], operand_b.descriptor((first_mma_k + mma_k) * kMmaKBytes), accum,
            std::make_index_sequence<Width / 2>());
    }
    cute::warpgroup_commit_batch();
  }

 private:
  using CutlassElement = formats::CutlassType<Element>;
  using Atom =
      decltype(cute::SM90::GMMA::rs_op_selector<CutlassElement, CutlassElement, float,
                                                InstructionShape<CutlassElement, Width>>());

  template <std::size_t... Index>
  BITLANE_DEVICE static void issue(const std::uint32_t (&operand_a)[4], std::uint64_t descriptor_b,
                                   // NOLINTNEXTLINE(readability-non-const-parameter): written.
                                   float* accum, std::index_sequence<Index...> /*accumulators*/) {
    Atom::fma(operand_a[0], operand_a[1], operand_a[2], operand_a[3], descriptor_b,
              accum[Index]...);
  }
};

}  // namespace bitlane::arch
