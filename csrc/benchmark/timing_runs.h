#pragma once

#include <functional>
#include <vector>

#include "bitlane/core/tensor.h"

namespace bitlane::harness {

/// Calls `warmup` and then `work`, and returns the duration of `work` in microseconds.
using Stopwatch =
    std::function<double(const std::function<void()>& warmup, const std::function<void()>& work)>;

Stopwatch make_host_stopwatch();
/// Times with CUDA events on `stream`. `warmup` keeps the GPU busy, which hides the latency of the
/// first launch.
Stopwatch make_gpu_stopwatch(Stream stream);

/// See `bitlane_time`.
std::vector<double> time_in_runs(const std::function<void(int)>& replay, int candidate_count,
                                 const Stopwatch& stopwatch, bool use_cooldown);

struct Bandwidth {
  double read;
  double copy;
};

/// See `bitlane_measure_bandwidth`.
Bandwidth measure_bandwidth();

}  // namespace bitlane::harness
