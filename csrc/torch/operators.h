// The operators that Python calls. Each writes to tensors that Python allocated, and returns
// nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bitlane/core/error.h"
#include "bitlane/quantized.h"

namespace bitlane::binding {

/// PyTorch's allocator could not provide a workspace.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// Returns whether PyTorch's grad mode is enabled in the calling thread.
bool is_grad_enabled();
/// Returns PyTorch's current stream on `device`, or null for the CPU.
Stream get_current_stream(Device device);

/// The arguments of one operator call. The binding adds them, and the operator reads them in the
/// same order. Tensors and numbers are two separate sequences.
class Call {
 public:
  static constexpr int kMaxTensors = 20;
  static constexpr int kMaxNumbers = 24;

  void add(const std::optional<TensorView>& tensor) { tensors_.at(tensor_count_++) = tensor; }
  /// Integers and booleans are also stored as doubles, because their valid values are small.
  void add(double number) { numbers_.at(number_count_++) = number; }

  const std::optional<TensorView>& read_optional_tensor() { return tensors_[next_tensor_index_++]; }
  const TensorView& read_tensor() { return read_optional_tensor().value(); }
  float read_float() { return static_cast<float>(numbers_[next_number_index_++]); }
  int read_int() { return static_cast<int>(numbers_[next_number_index_++]); }
  /// Reads a user-supplied integer, which may have any magnitude, and clamps it to [-2^62, 2^62].
  std::int64_t read_int64() {
    return static_cast<std::int64_t>(std::clamp(numbers_[next_number_index_++], -0x1p62, 0x1p62));
  }
  bool read_bool() { return read_int() != 0; }

  /// Returns the device of the first argument, which is always a tensor.
  [[nodiscard]] Device device() const { return tensors_[0].value().device; }
  [[nodiscard]] Stream stream() const { return get_current_stream(device()); }
  /// Allocates `bytes` from PyTorch's allocator. The memory is freed when the `Call` is destroyed.
  /// The allocator is stream-ordered, so it stays valid for the work enqueued on `stream()`.
  void* allocate_workspace(std::size_t bytes);

 private:
  std::array<std::optional<TensorView>, kMaxTensors> tensors_;
  std::array<double, kMaxNumbers> numbers_;
  std::shared_ptr<void> workspace_storage_;
  int tensor_count_ = 0;
  int number_count_ = 0;
  int next_tensor_index_ = 0;
  int next_number_index_ = 0;
};

enum class ParameterKind : std::uint8_t { kTensor, kOptionalTensor, kNumber };
enum class SupportedDevices : std::uint8_t { kCpu, kCuda, kBoth };

struct Parameter {
  std::string name;
  ParameterKind kind;
  bool is_written;
};

struct Operator {
  /// `schema` is the parameter list of a PyTorch operator schema, without the parentheses.
  Operator(std::string name, std::string schema, SupportedDevices devices, void (*run)(Call&));

  std::string name;
  std::string schema;
  std::vector<Parameter> parameters;
  SupportedDevices devices;
  void (*run)(Call&);
};

const std::vector<Operator>& get_all_operators();
void add_producer_operators(std::vector<Operator>& operators);
void add_gemm_operators(std::vector<Operator>& operators);

}  // namespace bitlane::binding
