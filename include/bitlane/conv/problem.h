#pragma once

#include <array>

namespace bitlane::conv {

/// The parameters of one axis: time, height or width. A 2D convolution keeps the default values for
/// the time axis.
struct Axis {
  int input = 1;
  int kernel = 1;
  int stride = 1;
  int dilation = 1;
  int front_padding = 0;
  int output = 1;
};

/// A convolution on contiguous, channels-last operands: `x` has shape `(batch, ..., channels)`, and
/// `filters` has shape `(filter_count, ..., channels)`.
struct Problem {
  void* x;
  void* filters;
  int batch;
  int channels;
  int filter_count;
  std::array<Axis, 3> axes;
};

/// The maximum kernel size per axis. CUTLASS's iterators keep one predicate bit per filter tap
/// along each axis.
inline constexpr int kMaxKernelExtent = 31;

}  // namespace bitlane::conv
