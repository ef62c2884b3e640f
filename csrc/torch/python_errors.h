#pragma once

#include <Python.h>

namespace bitlane::binding {

/// `set_exception_types(ArgumentError, UnsupportedProblemError, OutOfMemoryError)`.
PyObject* set_exception_types(PyObject* module, PyObject* arguments);

/// Sets the Python exception that corresponds to the C++ exception being handled, and returns null.
PyObject* translate_current_exception();

}  // namespace bitlane::binding
