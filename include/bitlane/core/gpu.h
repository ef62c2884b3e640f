#pragma once

namespace bitlane {

/// The CUDA device properties that the kernel heuristics and launches use.
struct Gpu {
  static constexpr int kMaxDevices = 64;

  int ordinal;
  int architecture;  ///< Compute capability, such as 90
  int sm_count;
  int shared_bytes_per_block;
  int l2_bytes;
};

}  // namespace bitlane
