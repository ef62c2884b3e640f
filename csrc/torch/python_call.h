// Python functions that run the operators. They read tensors through DLPack's C exchange API.
#pragma once

#include <Python.h>

#include <memory>

namespace bitlane::binding {

/// `set_torch_interface(exchange_api, plain_types, observers, observer_flags, increment_version,
/// tagged_storages)`: the PyTorch objects that a call needs. `_ops.py` describes each.
PyObject* set_torch_interface(PyObject* module, PyObject* arguments);

/// `bind(name, fallback)` returns a function that runs the operator `name` and increments the
/// version counter of each tensor that it wrote. Unless `fallback` is None, the function forwards
/// its arguments to `fallback` whenever the dispatcher or autograd must observe the call.
PyObject* bind(PyObject* module, PyObject* arguments);

/// Releases the GIL for the lifetime of the result, because a launch or a self-check can block.
inline auto release_gil() {
  return std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)>(PyEval_SaveThread(),
                                                                         PyEval_RestoreThread);
}

}  // namespace bitlane::binding
