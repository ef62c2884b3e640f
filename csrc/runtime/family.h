#pragma once

#include <atomic>
#include <optional>
#include <string_view>
#include <vector>

#include "bitlane/core/gpu.h"

namespace bitlane {

struct VariantInfo {
  const char* reason;  ///< Why the variant exists. Plain text that needs no escaping in JSON
  int lowest_architecture = 80;
  int highest_architecture = 121;
  int shared_bytes = 0;  ///< Shared memory per CTA, if some GPUs in that range have less
  bool is_built = true;  ///< False if this build's CUTLASS is too old for the variant

  [[nodiscard]] bool can_run_on(const Gpu& gpu) const {
    return is_built && gpu.architecture >= lowest_architecture &&
           gpu.architecture <= highest_architecture && gpu.shared_bytes_per_block >= shared_bytes;
  }
};

/// Returns the `VariantInfo` of each entry of `variants`, all of which must run on every GPU.
template <class Variants>
std::vector<VariantInfo> get_variant_infos(const Variants& variants) {
  std::vector<VariantInfo> infos;
  infos.reserve(variants.size());
  for (const auto& variant : variants) infos.push_back({variant.reason});
  return infos;
}

/// The indexed variants of a kernel family. Defining a `Family` at namespace scope registers it for
/// `force_variant` and `describe_build`.
class Family {
 public:
  /// `is_built` is whether this build contains the family's CUDA kernels.
  Family(const char* name, bool is_built, std::vector<VariantInfo> variants);

  static std::vector<Family*>& get_registry();
  static Family& get_by_name(std::string_view name);

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] const std::vector<VariantInfo>& variants() const { return variants_; }
  void check_variant_index(int variant_index) const;

  /// Throws unless this build has a variant for `gpu`. The message says how to rebuild, if needed.
  void require_support(const Gpu& gpu) const;

  /// Returns the index of the forced variant, if any. Throws if `gpu` cannot run that variant.
  [[nodiscard]] std::optional<int> get_forced_variant(const Gpu& gpu) const;
  std::optional<int> set_forced_variant(std::optional<int> variant_index);

 private:
  static constexpr int kByHeuristic = -1;

  const char* name_;
  bool is_built_;
  std::vector<VariantInfo> variants_;
  std::atomic<int> forced_variant_ = kByHeuristic;
};

}  // namespace bitlane
