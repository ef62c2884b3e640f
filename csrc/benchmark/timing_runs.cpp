#include "benchmark/timing_runs.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

namespace bitlane::harness {
namespace {

constexpr double kRunMicroseconds = 6000;
constexpr std::chrono::milliseconds kCooldown{40};
constexpr int kRounds = 5;

}  // namespace

Stopwatch make_host_stopwatch() {
  return [](const auto& warmup, const auto& work) {
    warmup();
    const auto start = std::chrono::steady_clock::now();
    work();
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::micro>(elapsed).count();
  };
}

std::vector<double> time_in_runs(const std::function<void(int)>& replay, int candidate_count,
                                 const Stopwatch& stopwatch, bool use_cooldown) {
  const auto time_run = [&](int index, int replay_count) {
    const auto work = [&] {
      for (int iteration = 0; iteration < replay_count; ++iteration) replay(index);
    };
    return stopwatch([&] { replay(index); }, work) / replay_count;
  };

  std::vector<int> replay_counts(candidate_count);
  for (int index = 0; index < candidate_count; ++index) {
    const double replay_microseconds = std::max(time_run(index, 1), 1.0);
    replay_counts[index] =
        std::max(1, static_cast<int>(kRunMicroseconds / replay_microseconds) - 1);
  }
  std::vector<std::array<double, kRounds>> samples(candidate_count);
  for (int round = 0; round < kRounds; ++round) {
    for (int index = 0; index < candidate_count; ++index) {
      if (use_cooldown) std::this_thread::sleep_for(kCooldown);
      samples[index][round] = time_run(index, replay_counts[index]);
    }
  }

  std::vector<double> medians;
  for (auto& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[kRounds / 2]);
  }
  return medians;
}

}  // namespace bitlane::harness
