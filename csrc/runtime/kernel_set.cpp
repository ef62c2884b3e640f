#include "runtime/kernel_set.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>

#include "bitlane/core/error.h"
#include "bitlane/core/variants.h"
#include "runtime/gpu_scope.h"

namespace bitlane {
namespace {

enum class KernelSet : std::uint8_t { kAuto, kPortable, kNative };
constexpr std::array<std::string_view, 3> kKernelSetNames{"auto", "portable", "native"};

KernelSet parse_kernel_set(const char* setting_name, std::string_view name) {
  const auto index = std::ranges::find(kKernelSetNames, name) - kKernelSetNames.begin();
  require(index < std::ssize(kKernelSetNames), setting_name,
          " must be auto, portable or native, got '", name, "'");
  return static_cast<KernelSet>(index);
}

std::atomic<KernelSet>& get_kernel_set() {
  static std::atomic<KernelSet> current = [] {
    const char* name = std::getenv("BITLANE_KERNELS");  // NOLINT(concurrency-mt-unsafe)
    return name == nullptr || *name == 0 ? KernelSet::kAuto
                                         : parse_kernel_set("BITLANE_KERNELS", name);
  }();
  return current;
}

bool is_native_enabled(const Gpu& gpu) {
  const KernelSet set = get_kernel_set();
  return set != KernelSet::kPortable && gpu.architecture >= (set == KernelSet::kNative ? 90 : 100);
}

thread_local bool is_in_self_check = false;

struct SelfCheckScope {
  SelfCheckScope() { is_in_self_check = true; }
  SelfCheckScope(const SelfCheckScope&) = delete;
  SelfCheckScope& operator=(const SelfCheckScope&) = delete;
  ~SelfCheckScope() { is_in_self_check = false; }
};

/// The cached self-check result of one device. A self-check that throws, for example because it is
/// out of memory, leaves `is_known` false and is retried.
struct SelfCheckResult {
  std::mutex mutex;
  std::atomic<bool> is_known;
  std::string mismatch;
};

SelfCheckResult& get_self_check_result(const Gpu& gpu) {
  static std::array<SelfCheckResult, Gpu::kMaxDevices> self_check_results;
  return self_check_results.at(gpu.ordinal);
}

void ensure_self_check_passed(const Gpu& gpu) {
  SelfCheckResult& self_check_result = get_self_check_result(gpu);
  if (!self_check_result.is_known) {
    const std::scoped_lock lock(self_check_result.mutex);
    const SelfCheckScope scope;
    if (!self_check_result.is_known)
      self_check_result.mismatch = find_native_mismatch(Device{gpu.ordinal});
    self_check_result.is_known = true;
  }
  require<Error>(self_check_result.mismatch.empty(),
                 "bitlane's native kernels failed their self-check on cuda:", gpu.ordinal, " (SM",
                 gpu.architecture, "): ", self_check_result.mismatch,
                 ". Set BITLANE_KERNELS=portable for the mma.sync variants and the software FP4 "
                 "encoder, and please send us the output of `bitlane verify`");
}

}  // namespace

std::string select_kernels(std::string_view name) {
  const KernelSet previous =
      get_kernel_set().exchange(parse_kernel_set("the set of kernels", name));
  return std::string(kKernelSetNames.at(static_cast<int>(previous)));
}

bool init(Device device) {
  if (!device.is_cuda()) return false;
  const GpuScope scope(device);
  if (!is_native_enabled(scope.gpu())) return false;
  ensure_self_check_passed(scope.gpu());
  return true;
}

bool is_sm90_backend_enabled() { return get_kernel_set() == KernelSet::kAuto; }

bool uses_native_kernels(const Gpu& gpu, Stream stream) {
  if (is_in_self_check) return true;
  if (!is_native_enabled(gpu)) return false;
  if (!get_self_check_result(gpu).is_known && is_capturing(stream)) return false;
  ensure_self_check_passed(gpu);
  return true;
}

bool is_checking_native_kernels() { return is_in_self_check; }

}  // namespace bitlane
