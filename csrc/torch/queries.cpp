#include "torch/queries.h"

#include <algorithm>
#include <climits>
#include <tuple>

#include "bitlane/core/variants.h"
#include "bitlane/moe.h"
#include "gemm/heuristics/native_gemm_query.h"
#include "torch/parameters.h"
#include "torch/python_call.h"
#include "torch/python_errors.h"

namespace bitlane::binding {
namespace {

// Each overload of `parse` sets a Python error if `object` has the wrong type.
void parse(PyObject* object, std::int64_t& value) { value = PyLong_AsLongLong(object); }
void parse(PyObject* object, int& value) {
  value = static_cast<int>(std::clamp<long long>(PyLong_AsLongLong(object), INT_MIN, INT_MAX));
}
void parse(PyObject* object, std::optional<int>& value) {
  if (object != Py_None) parse(object, value.emplace());
}
void parse(PyObject* object, std::string_view& value) {
  if (const char* text = PyUnicode_AsUTF8AndSize(object, nullptr)) value = text;
}

PyObject* to_python(bool value) { return PyBool_FromLong(value ? 1 : 0); }
PyObject* to_python(std::size_t value) { return PyLong_FromSize_t(value); }
PyObject* to_python(const std::string& value) { return PyUnicode_FromString(value.c_str()); }
PyObject* to_python(std::optional<int> value) {
  return value ? PyLong_FromLong(*value) : Py_NewRef(Py_None);
}

template <class Result, class... Parameters>
PyObject* call_query(Result (*query)(Parameters...), PyObject* arguments) try {
  // NOLINTNEXTLINE(misc-const-correctness): only an empty tuple is not written.
  std::tuple<Parameters...> values{};
  Py_ssize_t index = 0;
  const auto parse_next = [&](auto& value) {
    if (PyObject* object = PyTuple_GetItem(arguments, index++)) parse(object, value);
    return PyErr_Occurred() == nullptr;
  };
  if (!std::apply([&](auto&... value) { return (parse_next(value) && ...); }, values))
    return nullptr;
  auto released = release_gil();
  const Result result = std::apply(query, values);
  released.reset();
  return to_python(result);
} catch (...) {
  return translate_current_exception();
}

template <auto Query>
PyMethodDef make_method(const char* name) {
  return {name, [](PyObject*, PyObject* arguments) { return call_query(Query, arguments); },
          METH_VARARGS, nullptr};
}

bool init_device(int ordinal) { return init(Device{ordinal}); }

std::size_t get_moe_workspace_size(std::int64_t tokens, std::int64_t top_k, std::int64_t experts,
                                   std::int64_t hidden, std::int64_t intermediate, int encoding) {
  return moe_scratch_bytes({tokens, top_k, experts, hidden, intermediate, decode_format(encoding),
                            is_rotated(encoding)});
}

std::optional<int> get_native_gemm_min_rows(int encoding, std::int64_t n, std::int64_t k,
                                            int has_bias, int ordinal) {
  const Device device{ordinal};
  return gemm::get_native_gemm_min_rows(decode_format(encoding), {n, k}, has_bias != 0, device,
                                        get_current_stream(device));
}

}  // namespace

PyMethodDef* get_query_methods() {
  static PyMethodDef methods[] = {make_method<force_variant>("force_variant"),
                                  make_method<find_obstacle>("find_obstacle"),
                                  make_method<can_run>("can_run"),
                                  make_method<select_kernels>("select_kernels"),
                                  make_method<init_device>("init"),
                                  make_method<describe_build>("describe_build"),
                                  make_method<get_moe_workspace_size>("get_moe_workspace_size"),
                                  make_method<get_native_gemm_min_rows>("get_native_gemm_min_rows"),
                                  {}};
  return methods;
}

}  // namespace bitlane::binding
