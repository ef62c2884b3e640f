// Kernel selection and build queries. A family is the set of kernels for one kind of operator, and
// a variant is one kernel configuration in it. An unknown family name or an out-of-range variant
// index throws `ArgumentError`.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bitlane/core/tensor.h"

namespace bitlane {

/// Selects the kernel set that the heuristics choose from in all later calls of this process, and
/// returns the previous setting. The initial setting is the environment variable BITLANE_KERNELS,
/// or "auto" if it is unset. Throws `ArgumentError` unless `name` is one of:
///
///   "auto"       the fastest kernels for each GPU
///   "portable"   the `mma.sync` kernels and the software FP4 encoder
///   "native"     like "auto", but Hopper also uses Blackwell's heuristic, self-check and
///                grouped GEMM
std::string select_kernels(std::string_view name);

/// Returns whether `device` uses the native kernels and, if so, runs the self-check, which compares
/// them with a reference. Throws `Error` on a mismatch. The self-check runs once per device and
/// synchronizes only with its own work. The first operator call outside a CUDA graph capture also
/// runs it; until it has run, captured calls use the portable kernels.
bool init(Device device);

int count_variants(std::string_view family);

/// Forces all later calls of `family` in this process to use variant `variant_index`, or the
/// heuristic if it is empty. Returns the previous setting. A call that the forced variant
/// cannot implement throws `UnsupportedProblemError`.
std::optional<int> force_variant(std::string_view family, std::optional<int> variant_index);

/// Returns the reason that the kernels of `family` are unsupported on CUDA device `ordinal`, with
/// the remedy, or an empty string if they are supported.
std::string find_obstacle(std::string_view family, int ordinal);

/// Returns whether this build can run `variant_index` of `family` on CUDA device `ordinal`.
bool can_run(std::string_view family, int variant_index, int ordinal);

/// Returns JSON that lists the built architectures, the CUTLASS version, and each family with its
/// variants in index order.
std::string describe_build();

}  // namespace bitlane
