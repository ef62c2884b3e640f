#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "bitlane/moe/params.h"
#include "bitlane/producers/kernel_common.cuh"

namespace bitlane::moe_layer {

/// One thread's chunk of a token. It is quantized once and can be stored in several rows.
class TokenChunk {
 public:
  struct Params {
    QuantizeParams quantize_params;
    cutlass::FastDivmod row_threads;

    explicit Params(const QuantizeParams& quantize_params)
        : quantize_params(quantize_params),
          row_threads(ceil_div(quantize_params.width, formats::Fp8Block::kSize) *
                      producers::kLanesPerScale) {}

    [[nodiscard]] int get_cta_count(int block_threads) const {
      return ceil_div(quantize_params.tokens * row_threads.divisor, block_threads);
    }
  };

  BITLANE_DEVICE TokenChunk(const Params& params, int thread) : params_(params.quantize_params) {
    const int token = params.row_threads.div(thread);
    const int column = (thread - token * params.row_threads.divisor) * producers::kChunkSize;
    in_bounds_ = token < params_.tokens && column < params_.width;
    if (in_bounds_)
      position_ = {static_cast<std::uint32_t>(token), static_cast<std::uint32_t>(column)};
  }

  [[nodiscard]] BITLANE_DEVICE std::uint32_t token() const { return position_.row; }

  BITLANE_DEVICE void prefetch() const {
    arch::prefetch_to_l2(params_.x.at<std::uint16_t>(position_.row, position_.column));
  }

  /// Loads and quantizes the chunk. All lanes of the warp must call this function.
  BITLANE_DEVICE void quantize() {
    using Fp16Vector = producers::PackedVector<formats::Float16>;
    using Bf16Vector = producers::PackedVector<formats::BFloat16>;
    const Fp16Vector loaded = Fp16Vector::load(params_.x, position_);
    const producers::Chunk values =
        params_.is_fp16 ? loaded.widen() : formats::bit_cast<Bf16Vector>(loaded).widen();
    const float thread_amax = in_bounds_ ? values.amax() : 0.0F;
    scale_ = formats::Fp8Block::compute_scale(
        arch::reduce_lanes<producers::kLanesPerScale>(thread_amax, arch::max_or_nan));
    codes_ = producers::Fp8BlockSink::encode(values, scale_);
  }

  BITLANE_DEVICE void store(std::uint32_t row) const {
    constexpr int kBlock = formats::Fp8Block::kSize;
    if (!in_bounds_) return;
    codes_.store(params_.sink.codes, {row, position_.column});
    if (position_.column % kBlock == 0)
      params_.sink.store_scale(row, position_.column / kBlock, scale_);
  }

 private:
  const QuantizeParams& params_;
  bool in_bounds_;
  producers::Position position_ = {};
  float scale_;
  producers::PackedVector<formats::E4M3> codes_;
};

}  // namespace bitlane::moe_layer
