#pragma once

#include <Python.h>

namespace bitlane::binding {

/// Returns the method table of the module's functions that take no tensors. It ends with an empty
/// sentinel entry.
PyMethodDef* get_query_methods();

}  // namespace bitlane::binding
