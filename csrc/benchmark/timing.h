// The timing harness of all benchmarks. It has a C interface so that Python can call it too. Each
// function returns null on success and an error message on failure.
#pragma once

#include "bitlane/core/tensor.h"

extern "C" {

/// Times `candidate_count` implementations in round-robin order and writes the median duration of
/// one `replay(index)` to `microseconds[index]`. Each timing run repeats `replay` for about 6 ms.
/// With `use_cooldown`, a 40 ms sleep precedes each run, so that all candidates start in the same
/// power state. With `on_gpu`, `replay` must enqueue its work on `stream`.
const char* bitlane_time(void (*replay)(int), int candidate_count, int on_gpu,
                         bitlane::Stream stream, int use_cooldown, double* microseconds);

/// Measures the memory bandwidth of the current GPU in bytes per microsecond: `read` for a
/// read-only kernel, and `copy` for a copy kernel, counting both its reads and its writes.
const char* bitlane_measure_bandwidth(double* read, double* copy);
}
