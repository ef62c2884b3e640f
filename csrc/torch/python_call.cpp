#include "torch/python_call.h"

#include <ATen/dlpack.h>

#include <algorithm>
#include <span>

#include "torch/operators.h"
#include "torch/python_errors.h"

namespace bitlane::binding {
namespace {

using Arguments = std::span<PyObject* const>;
using OwnedObject =
    std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

/// A global variable of a Python module, and its value while nothing observes the dispatcher.
struct ObserverFlag {
  PyObject* globals;
  PyObject* name;
  PyObject* inactive_value;
};

struct TorchInterface {
  const DLPackExchangeAPI* exchange;
  std::vector<PyObject*> plain_types;
  std::vector<PyObject*> observers;
  std::vector<ObserverFlag> observer_flags;
  PyObject* increment_version;
  PyObject* tagged_storages;
  PyObject* requires_grad_name = PyUnicode_InternFromString("requires_grad");
  PyObject* storage_offset_name = PyUnicode_InternFromString("storage_offset");
};

/// `torch_interface` and every `Binding` live until the process exits.
const TorchInterface* torch_interface = nullptr;

struct Binding {
  const Operator* op;
  PyObject* fallback;  ///< Null if the dispatcher calls this binding as a kernel.
};

DType convert_dtype(DLDataType type) {
  constexpr struct {
    std::uint8_t code;
    std::uint8_t bits;
    DType dtype;
  } kKnown[] = {{kDLBfloat, 16, DType::kBFloat16},
                {kDLFloat, 16, DType::kFloat16},
                {kDLFloat, 32, DType::kFloat32},
                {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
                {kDLUInt, 8, DType::kUInt8},
                {kDLInt, 32, DType::kInt32},
                {kDLInt, 64, DType::kInt64},
                {kDLFloat, 64, DType::kFloat64},
                {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
                {kDLInt, 8, DType::kInt8}};
  for (const auto& known : kKnown) {
    if (type.code == known.code && type.bits == known.bits) return known.dtype;
  }
  return DType::kOther;
}

/// Steals the reference to `result`. A null `result`, from a failed Python call, counts as true.
bool is_truthy(PyObject* result) {
  const OwnedObject owned(result);
  return result != Py_False && (result == nullptr || PyObject_IsTrue(result) != 0);
}

bool is_dispatch_observed() {
  const auto is_active = [](PyObject* observer) {
    return is_truthy(PyObject_CallNoArgs(observer));
  };
  const auto is_set = [](const ObserverFlag& flag) {
    return PyDict_GetItemWithError(flag.globals, flag.name) != flag.inactive_value;
  };
  return std::ranges::any_of(torch_interface->observers, is_active) ||
         std::ranges::any_of(torch_interface->observer_flags, is_set);
}

/// uint8 tensors cannot require grad. `_autograd.py` tags their storages instead.
bool may_require_grad(PyObject* object, DType dtype) {
  if (dtype == DType::kUInt8) return PyDict_Size(torch_interface->tagged_storages) != 0;
  if (dtype == DType::kInt32 || dtype == DType::kInt64) return false;
  return is_truthy(PyObject_GetAttr(object, torch_interface->requires_grad_name));
}

/// After `untyped_storage().resize_(0)`, a tensor's address is its storage offset in bytes. Only
/// addresses that could be such an offset cost a Python call.
bool is_storage_freed(PyObject* object, const TensorView& view, int element_bytes) {
  constexpr std::uintptr_t kMaxStorageBytes = std::uintptr_t{1} << 40;
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (address >= kMaxStorageBytes || view.shape.product() == 0) return false;
  const OwnedObject offset(
      PyObject_CallMethodObjArgs(object, torch_interface->storage_offset_name, nullptr));
  return offset && address == PyLong_AsSize_t(offset.get()) * element_bytes;
}

/// Returns false if DLPack has set a Python error, or if the call needs `binding.fallback`.
bool add_tensor(const Binding& binding, const Parameter& parameter, PyObject* object,
                bool is_grad_mode, Call& call) {
  const bool has_fallback = binding.fallback != nullptr;
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (has_fallback && !std::ranges::contains(torch_interface->plain_types, type)) return false;
  DLTensor tensor;
  if (torch_interface->exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0)
    return false;

  const bool on_gpu = tensor.device.device_type == kDLCUDA;
  const bool on_cpu = tensor.device.device_type == kDLCPU;
  const DType dtype = convert_dtype(tensor.dtype);
  if (has_fallback) {
    if (!on_gpu && !(on_cpu && binding.op->devices == SupportedDevices::kBoth)) return false;
    if (is_grad_mode && may_require_grad(object, dtype)) return false;
  }
  require(on_gpu || on_cpu, parameter.name, " must be on the CPU or a CUDA device");
  const TensorView view{static_cast<char*>(tensor.data) + tensor.byte_offset, dtype,
                        on_gpu ? Device{tensor.device.device_id} : Device{},
                        Extents(std::span(tensor.shape, tensor.ndim)),
                        Extents(std::span(tensor.strides, tensor.ndim))};
  require(!is_storage_freed(object, view, tensor.dtype.bits / 8), parameter.name,
          " must have storage for its shape ", view.shape, ", got a storage that was freed");
  call.add(view);
  return true;
}

/// Returns false under the same conditions as `add_tensor`, or if a number cannot be converted.
bool add_arguments(const Binding& binding, Arguments arguments, Call& call) {
  const std::vector<Parameter>& parameters = binding.op->parameters;
  require(arguments.size() == parameters.size(), binding.op->name, " must get ", parameters.size(),
          " arguments, got ", arguments.size());
  const bool is_grad_mode = is_grad_enabled();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    PyObject* argument = arguments[index];
    const Parameter& parameter = parameters[index];
    if (parameter.kind == ParameterKind::kNumber) {
      const double number =
          PyFloat_CheckExact(argument) ? PyFloat_AsDouble(argument) : PyLong_AsDouble(argument);
      if (number == -1 && PyErr_Occurred() != nullptr) return false;
      call.add(number);
    } else if (parameter.kind == ParameterKind::kOptionalTensor && argument == Py_None) {
      call.add(std::nullopt);
    } else if (!add_tensor(binding, parameter, argument, is_grad_mode, call)) {
      return false;
    }
  }
  return PyErr_Occurred() == nullptr;
}

OwnedObject make_tuple(Arguments items) {
  OwnedObject tuple(PyTuple_New(std::ssize(items)));
  for (Py_ssize_t index = 0; tuple && index < std::ssize(items); ++index) {
    PyTuple_SetItem(tuple.get(), index, Py_NewRef(items[index]));
  }
  return tuple;
}

PyObject* increment_versions(const Operator& op, Arguments arguments) {
  std::array<PyObject*, Call::kMaxTensors> written;
  std::size_t count = 0;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (op.parameters[index].is_written && arguments[index] != Py_None) {
      written[count++] = arguments[index];
    }
  }
  const OwnedObject tensors = make_tuple({written.data(), count});
  if (!tensors) return nullptr;
  return PyObject_CallFunctionObjArgs(torch_interface->increment_version, tensors.get(), nullptr);
}

PyObject* call_operator(PyObject* capsule, PyObject* const* first, Py_ssize_t count) try {
  const auto& binding = *static_cast<const Binding*>(PyCapsule_GetPointer(capsule, nullptr));
  const Arguments arguments(first, count);
  Call call;
  const bool is_observed = binding.fallback != nullptr && is_dispatch_observed();
  if (is_observed || !add_arguments(binding, arguments, call)) {
    if (binding.fallback == nullptr) return nullptr;
    PyErr_Clear();
    const OwnedObject tuple = make_tuple(arguments);
    return tuple ? PyObject_CallObject(binding.fallback, tuple.get()) : nullptr;
  }
  {
    const auto released = release_gil();
    binding.op->run(call);
  }
  return increment_versions(*binding.op, arguments);
} catch (...) {
  return translate_current_exception();
}

std::vector<PyObject*> get_items(PyObject* tuple) {
  std::vector<PyObject*> items(PyTuple_Size(tuple));
  for (Py_ssize_t index = 0; index < std::ssize(items); ++index) {
    items[index] = PyTuple_GetItem(tuple, index);
  }
  return items;
}

}  // namespace

PyObject* set_torch_interface(PyObject* /*module*/, PyObject* arguments) {
  PyObject* capsule = nullptr;
  PyObject* types = nullptr;
  PyObject* observers = nullptr;
  PyObject* flag_tuples = nullptr;
  PyObject* increment_version = nullptr;
  PyObject* tagged_storages = nullptr;
  if (PyArg_ParseTuple(arguments, "OO!O!O!OO!", &capsule, &PyTuple_Type, &types, &PyTuple_Type,
                       &observers, &PyTuple_Type, &flag_tuples, &increment_version, &PyDict_Type,
                       &tagged_storages) == 0) {
    return nullptr;
  }
  const auto* exchange =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (exchange == nullptr) return nullptr;
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    return PyErr_Format(PyExc_ImportError, "PyTorch has DLPack %u. Rebuild bitlane against it",
                        exchange->header.version.major);
  }
  std::vector<ObserverFlag> flags;
  for (PyObject* tuple : get_items(flag_tuples)) {
    ObserverFlag& flag = flags.emplace_back();
    if (PyArg_ParseTuple(tuple, "O!UO", &PyDict_Type, &flag.globals, &flag.name,
                         &flag.inactive_value) == 0)
      return nullptr;
  }
  Py_IncRef(arguments);  // The tuple keeps all of these objects alive.
  torch_interface = new TorchInterface{exchange, get_items(types),  get_items(observers),
                                       flags,    increment_version, tagged_storages};
  Py_RETURN_NONE;
}

PyObject* bind(PyObject* /*module*/, PyObject* arguments) {
  const char* name = nullptr;
  PyObject* fallback = nullptr;
  if (PyArg_ParseTuple(arguments, "sO", &name, &fallback) == 0) return nullptr;
  const auto op = std::ranges::find(get_all_operators(), name, &Operator::name);
  if (op == get_all_operators().end()) return PyErr_Format(PyExc_KeyError, "%s", name);

  static PyMethodDef definition{
      "call_operator", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_operator)),
      METH_FASTCALL, nullptr};
  auto* binding = new Binding{&*op, fallback == Py_None ? nullptr : Py_NewRef(fallback)};
  return PyCFunction_NewEx(&definition, PyCapsule_New(binding, nullptr, nullptr), nullptr);
}

}  // namespace bitlane::binding
