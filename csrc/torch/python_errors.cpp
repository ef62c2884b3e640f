#include "torch/python_errors.h"

#include <exception>

#include "torch/operators.h"

namespace bitlane::binding {
namespace {

PyObject* argument_error = nullptr;
PyObject* unsupported_problem_error = nullptr;
PyObject* out_of_memory_error = nullptr;

}  // namespace

PyObject* set_exception_types(PyObject* /*module*/, PyObject* arguments) {
  if (PyArg_ParseTuple(arguments, "OOO", &argument_error, &unsupported_problem_error,
                       &out_of_memory_error) == 0) {
    return nullptr;
  }
  Py_IncRef(arguments);  // The tuple keeps the three types alive for the life of the process.
  Py_RETURN_NONE;
}

PyObject* translate_current_exception() {
  try {
    throw;
  } catch (const ArgumentError& error) {
    PyErr_SetString(argument_error, error.what());
  } catch (const UnsupportedProblemError& error) {
    PyErr_SetString(unsupported_problem_error, error.what());
  } catch (const OutOfMemoryError& error) {
    PyErr_SetString(out_of_memory_error, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace bitlane::binding
