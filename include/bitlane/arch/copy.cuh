#pragma once

#include <cstdint>

#include "bitlane/core/macros.h"

namespace bitlane::arch {

/// Starts a 16-byte `cp.async` from `source` to the shared-memory address `destination`, or
/// zero-fills `destination` if `predicate` is false. The L2 prefetches the enclosing 256 bytes.
BITLANE_DEVICE void cp_async_zfill(std::uint32_t destination, const void* source, bool predicate) {
  asm volatile(
      "{ .reg .pred ignored;\n"
      "setp.eq.b32 ignored, %2, 0;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, ignored; }"
      :
      : "r"(destination), "l"(source), "r"(static_cast<int>(predicate))
      : "memory");
}

/// Waits for all `cp.async` copies that this thread has issued.
BITLANE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Lets the L2 discard the aligned 128-byte cache line at `line` without writing it back. The
/// contents of the line are then undefined.
BITLANE_DEVICE void discard_l2_line(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" : : "l"(line) : "memory");
}

}  // namespace bitlane::arch
