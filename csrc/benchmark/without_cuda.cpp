#include "benchmark/timing_runs.h"
#include "bitlane/core/error.h"

namespace bitlane::harness {

Stopwatch make_gpu_stopwatch(Stream /*stream*/) { fail("GPU timing requires a build with CUDA"); }
Bandwidth measure_bandwidth() { fail("GPU timing requires a build with CUDA"); }

}  // namespace bitlane::harness
