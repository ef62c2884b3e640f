// The Python module `_native`. `_ops.py` registers its operators with PyTorch's dispatcher.
#include <Python.h>

#include "torch/operators.h"
#include "torch/python_call.h"
#include "torch/python_errors.h"
#include "torch/queries.h"

namespace bitlane::binding {
namespace {

/// `get_schema(name)` returns the operator's parameter list.
PyObject* get_schema(PyObject* /*module*/, PyObject* arguments) {
  const char* name = nullptr;
  if (PyArg_ParseTuple(arguments, "s", &name) == 0) return nullptr;
  const auto found = std::ranges::find(get_all_operators(), name, &Operator::name);
  if (found == get_all_operators().end()) return PyErr_Format(PyExc_KeyError, "%s", name);
  return PyUnicode_FromString(found->schema.c_str());
}

}  // namespace
}  // namespace bitlane::binding

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives this name from the module's.
PyMODINIT_FUNC PyInit__native() {
  namespace binding = bitlane::binding;
  static PyMethodDef methods[] = {
      {"bind", binding::bind, METH_VARARGS, nullptr},
      {"get_schema", binding::get_schema, METH_VARARGS, nullptr},
      {"set_exception_types", binding::set_exception_types, METH_VARARGS, nullptr},
      {"set_torch_interface", binding::set_torch_interface, METH_VARARGS, nullptr},
      {}};
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, {}, {}, {}, {}};
  PyObject* module = PyModule_Create(&definition);
  if (module == nullptr || PyModule_AddFunctions(module, binding::get_query_methods()) != 0) {
    Py_XDECREF(module);
    return nullptr;
  }
  return module;
}
