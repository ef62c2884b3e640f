#include "torch/operators.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <sstream>
#include <utility>

#include "bitlane/core/error.h"

// The symbol is weak because a CPU-only PyTorch does not define it.
#pragma weak aoti_torch_get_current_cuda_stream
extern "C" std::int32_t aoti_torch_get_current_cuda_stream(std::int32_t device, void** stream);

namespace bitlane::binding {
namespace {

ParameterKind parse_kind(const std::string& type) {
  if (!type.starts_with("Tensor")) return ParameterKind::kNumber;
  return type.ends_with('?') ? ParameterKind::kOptionalTensor : ParameterKind::kTensor;
}

}  // namespace

bool is_grad_enabled() { return aoti_torch_grad_mode_is_enabled(); }

Stream get_current_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  void* stream = nullptr;
  require<Error>(aoti_torch_get_current_cuda_stream != nullptr &&
                     aoti_torch_get_current_cuda_stream(device.ordinal, &stream) == 0,
                 "PyTorch has no stream on ", device);
  return static_cast<Stream>(stream);
}

void* Call::allocate_workspace(std::size_t bytes) {
  const auto size = static_cast<std::int64_t>(bytes);
  const std::int64_t stride = 1;
  AtenTensorHandle tensor = nullptr;
  // Libraries that retry with a smaller batch match PyTorch's "CUDA out of memory." prefix.
  require<OutOfMemoryError>(
      aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                               aoti_torch_device_type_cuda(), device().ordinal, &tensor) == 0,
      "CUDA out of memory. PyTorch could not allocate ", bytes, " bytes of workspace on ",
      device());
  workspace_storage_.reset(tensor, aoti_torch_delete_tensor_object);
  void* data = nullptr;
  aoti_torch_get_data_ptr(tensor, &data);
  return data;
}

Operator::Operator(std::string name, std::string schema, SupportedDevices devices,
                   void (*run)(Call&))
    : name(std::move(name)), schema(std::move(schema)), devices(devices), run(run) {
  std::istringstream tokens(this->schema);
  for (std::string type, parameter; tokens >> type >> parameter;) {
    parameters.push_back(
        {parameter.substr(0, parameter.find(',')), parse_kind(type), type.contains('!')});
  }
}

const std::vector<Operator>& get_all_operators() {
  static const std::vector<Operator> all_operators = [] {
    std::vector<Operator> operators;
    add_producer_operators(operators);
    add_gemm_operators(operators);
    return operators;
  }();
  return all_operators;
}

}  // namespace bitlane::binding
