#include "runtime/family.h"

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <utility>

#include "bitlane/core/error.h"
#include "bitlane/core/variants.h"
#include "build_config.h"
#include "runtime/gpu_scope.h"
#include "runtime/kernel_set.h"

namespace bitlane {
namespace {

/// Returns whether this build has code for `architecture`. Code runs on later minor versions of the
/// same major architecture, and Blackwell code also runs on earlier minor versions.
bool is_built_for(int architecture) {
  return std::ranges::any_of(build::kArchitectures, [&](int built) {
    return built / 10 == architecture / 10 && (built <= architecture || built >= 100);
  });
}

template <class Items, class Write>
void write_list(std::ostream& json, const Items& items, Write write) {
  const char* separator = "";
  json << '[';
  for (const auto& item : items) {
    json << std::exchange(separator, ", ");
    write(item);
  }
  json << ']';
}

}  // namespace

Family::Family(const char* name, bool is_built, std::vector<VariantInfo> variants)
    : name_(name), is_built_(is_built), variants_(std::move(variants)) {
  get_registry().push_back(this);
}

std::vector<Family*>& Family::get_registry() {
  static std::vector<Family*> families;
  return families;
}

Family& Family::get_by_name(std::string_view name) {
  std::ostringstream names;
  for (Family* family : get_registry()) {
    if (family->name() == name) return *family;
    names << ' ' << family->name();
  }
  fail("family must be one of", names.str(), ", got '", name, "'");
}

void Family::check_variant_index(int variant_index) const {
  require(variant_index >= 0 && variant_index < std::ssize(variants_), "the variant of ", name_,
          " must be from 0 to ", variants_.size() - 1, ", got ", variant_index);
}

void Family::require_support(const Gpu& gpu) const {
  const auto is_supported = [&](const VariantInfo& variant) { return variant.can_run_on(gpu); };
  require<UnsupportedProblemError>(
      std::ranges::any_of(variants_, is_supported), "unsupported GPU: cuda:", gpu.ordinal, " is SM",
      gpu.architecture, ", and the ", name_, " family has no kernel for it");
  require<UnsupportedProblemError>(
      is_built_for(gpu.architecture), "unsupported GPU: cuda:", gpu.ordinal, " is SM",
      gpu.architecture,
      ", which this build of bitlane leaves out. Rebuild it with BITLANE_ARCHS=", gpu.architecture);
  require<UnsupportedProblemError>(is_built_, "this build of bitlane leaves out the ", name_,
                                   " kernels. Rebuild it with BITLANE_FAMILIES=all");
}

std::optional<int> Family::get_forced_variant(const Gpu& gpu) const {
  const int variant_index = forced_variant_.load(std::memory_order_relaxed);
  if (variant_index == kByHeuristic || is_checking_native_kernels()) return std::nullopt;
  require<UnsupportedProblemError>(
      variants_[variant_index].is_built, "variant ", variant_index, " of ", name_,
      " needs a build with CUTLASS 4.6 or later, and this one has ", build::kCutlassVersion);
  require<UnsupportedProblemError>(variants_[variant_index].can_run_on(gpu), "variant ",
                                   variant_index, " of ", name_, " does not run on SM",
                                   gpu.architecture);
  return variant_index;
}

std::optional<int> Family::set_forced_variant(std::optional<int> variant_index) {
  if (variant_index) check_variant_index(*variant_index);
  const int previous = forced_variant_.exchange(variant_index.value_or(kByHeuristic));
  return previous == kByHeuristic ? std::nullopt : std::optional(previous);
}

int count_variants(std::string_view family) {
  return static_cast<int>(Family::get_by_name(family).variants().size());
}

std::optional<int> force_variant(std::string_view family, std::optional<int> variant_index) {
  return Family::get_by_name(family).set_forced_variant(variant_index);
}

std::string find_obstacle(std::string_view family, int ordinal) {
  const Family& found = Family::get_by_name(family);
  try {
    found.require_support(GpuScope(Device{ordinal}).gpu());
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

bool can_run(std::string_view family, int variant_index, int ordinal) {
  const Family& found = Family::get_by_name(family);
  found.check_variant_index(variant_index);
  return find_obstacle(family, ordinal).empty() &&
         found.variants()[variant_index].can_run_on(GpuScope(Device{ordinal}).gpu());
}

std::string describe_build() {
  std::ostringstream json;
  json << R"({"architectures": )";
  write_list(json, build::kArchitectures, [&](int architecture) { json << architecture; });
  json << R"(, "cutlass": ")" << build::kCutlassVersion << R"(", "families": )";
  write_list(json, Family::get_registry(), [&](const Family* family) {
    json << R"({"name": ")" << family->name() << R"(", "variants": )";
    write_list(json, family->variants(), [&](const VariantInfo& variant) {
      json << R"({"reason": ")" << variant.reason << R"(", "lowest_architecture": )"
           << variant.lowest_architecture << R"(, "highest_architecture": )"
           << variant.highest_architecture << R"(, "is_built": )" << std::boolalpha
           << variant.is_built << '}';
    });
    json << '}';
  });
  json << '}';
  return json.str();
}

}  // namespace bitlane
