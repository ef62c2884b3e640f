#include "benchmark/timing.h"

#include <algorithm>
#include <exception>
#include <string>

#include "benchmark/timing_runs.h"
#include "bitlane/core/error.h"

namespace harness = bitlane::harness;

namespace {

template <class Work>
const char* catch_error_message(Work work) {
  thread_local std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
  return nullptr;
}

}  // namespace

const char* bitlane_time(void (*replay)(int), int candidate_count, int on_gpu,
                         bitlane::Stream stream, int use_cooldown, double* microseconds) {
  return catch_error_message([&] {
    const auto stopwatch =
        on_gpu != 0 ? harness::make_gpu_stopwatch(stream) : harness::make_host_stopwatch();
    std::ranges::copy(harness::time_in_runs(replay, candidate_count, stopwatch, use_cooldown != 0),
                      microseconds);
  });
}

const char* bitlane_measure_bandwidth(double* read, double* copy) {
  return catch_error_message([&] {
    const harness::Bandwidth bandwidth = harness::measure_bandwidth();
    *read = bandwidth.read;
    *copy = bandwidth.copy;
  });
}
