#pragma once

#include <cstdint>

#include "bitlane/arch/barrier.cuh"

namespace bitlane::arch {

/// The full and empty barriers of a circular buffer of `Stages` shared-memory stages, which
/// producer warps fill and consumer warps release in order.
template <int Stages>
struct Pipeline {
  Barrier full_barrier[Stages];
  Barrier empty_barrier[Stages];

  BITLANE_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    for (int stage_index = 0; stage_index < Stages; ++stage_index) {
      full_barrier[stage_index].init(producer_arrivals);
      empty_barrier[stage_index].init(consumer_arrivals);
    }
  }
};

/// A warp's pipeline state: stage index and phase bit. The warp must wait on the same stages in
/// every phase, because an mbarrier wait compares only the phase parity.
template <int Stages>
class PipelineState {
 public:
  BITLANE_DEVICE explicit PipelineState(Pipeline<Stages>& pipeline) : pipeline_(pipeline) {}

  [[nodiscard]] BITLANE_DEVICE int stage_index() const { return stage_index_; }
  BITLANE_DEVICE Barrier& full_barrier() { return pipeline_.full_barrier[stage_index_]; }
  BITLANE_DEVICE Barrier& empty_barrier() { return pipeline_.empty_barrier[stage_index_]; }
  BITLANE_DEVICE void consumer_wait() { full_barrier().wait(phase_); }
  /// Waits until the current stage is empty. Returns immediately during the first phase.
  BITLANE_DEVICE void producer_acquire() { empty_barrier().wait(phase_ ^ 1); }

  /// Advances by `stage_count` stages, which must be at most `Stages`.
  BITLANE_DEVICE void advance(int stage_count = 1) {
    stage_index_ += stage_count;
    if (stage_index_ >= Stages) {
      stage_index_ -= Stages;
      phase_ ^= 1;
    }
  }

  /// Like `advance`, but `stage_count` may exceed `Stages`.
  BITLANE_DEVICE void skip(int stage_count) {
    phase_ ^= (stage_index_ + stage_count) / Stages % 2;
    stage_index_ = (stage_index_ + stage_count) % Stages;
  }

 private:
  Pipeline<Stages>& pipeline_;
  int stage_index_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace bitlane::arch
