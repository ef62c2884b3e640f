// An LD_PRELOAD library that overrides `bitlane::norm`, to test that the workflow stops when a
// kernel's result is incorrect.
#include "bitlane/producers.h"

/// Quantizes `arguments.x` without normalizing it.
void bitlane::norm(const NormArguments& arguments, const OutputSpec& out, Stream stream) {
  quantize(arguments.x, out, stream);
}
