// Operators receive each struct as a sequence of flattened parameters. Each `get_*_schema` returns
// the schema of one sequence, with `name` as the prefix of the parameter names, and the matching
// `read_*` reconstructs the struct from a `Call`.
#pragma once

#include <string>

#include "torch/operators.h"

namespace bitlane::binding {

// `encoding` is 4 * `Format`, plus 2 for `ScaleLayout::kLinear`, plus 1 if the tensor is rotated.
inline Format decode_format(std::int64_t encoding) { return static_cast<Format>(encoding / 4); }
inline ScaleLayout decode_scale_layout(std::int64_t encoding) {
  return encoding / 2 % 2 != 0 ? ScaleLayout::kLinear : ScaleLayout::kSwizzled;
}
inline bool is_rotated(std::int64_t encoding) { return encoding % 2 != 0; }

std::string get_activations_schema(const std::string& name, bool is_written = false);
Activations read_activations(Call& call);

std::string get_weight_schema(const std::string& name, bool is_written = false);
Weight read_weight(Call& call);

std::string get_output_spec_schema();
OutputSpec read_output_spec(Call& call);

}  // namespace bitlane::binding
