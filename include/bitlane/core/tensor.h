#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

struct CUstream_st;

namespace bitlane {

/// The same type as `cudaStream_t`. Ignored for CPU tensors.
using Stream = CUstream_st*;

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kUInt8,
  kInt32,
  kInt64,
  // No operator accepts the remaining dtypes. They exist so that error messages can name them.
  kFloat64,
  kFloat8E5M2,
  kInt8,
  kOther,
};

/// Returns the size of one element, in bytes.
int size_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// A CUDA device ordinal, or the CPU if `ordinal` is negative.
struct Device {
  int ordinal = -1;

  [[nodiscard]] bool is_cuda() const { return ordinal >= 0; }
  bool operator==(const Device&) const = default;
};
std::ostream& operator<<(std::ostream& stream, Device device);

/// The sizes or strides of a tensor, outermost axis first.
class Extents {
 public:
  static constexpr int kMaxRank = 8;

  Extents() = default;
  /// Throws `ArgumentError` if `values` has more than `kMaxRank` entries.
  explicit Extents(std::span<const std::int64_t> values);
  Extents(std::initializer_list<std::int64_t> values) : Extents(std::span(values)) {}

  [[nodiscard]] int rank() const { return rank_; }
  /// A negative `axis` counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? rank_ + axis : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? rank_ + axis : axis]; }
  /// Returns a copy in which the entry for `axis` is `value`.
  [[nodiscard]] Extents with(int axis, std::int64_t value) const;
  [[nodiscard]] std::int64_t product() const;
  bool operator==(const Extents&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};
std::ostream& operator<<(std::ostream& stream, const Extents& extents);

/// A non-owning view of the caller's memory. Strides are in elements and must be non-negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  Extents shape;
  Extents strides;

  /// Returns a view of the range [first, first + count) of the last axis.
  [[nodiscard]] TensorView columns(std::int64_t first, std::int64_t count) const;

  /// Returns a contiguous row-major view of `data`.
  static TensorView dense(void* data, DType dtype, Device device, const Extents& shape);
};

}  // namespace bitlane
