// Argument checks, shared by all families.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "bitlane/core/error.h"
#include "bitlane/core/rows.h"
#include "bitlane/core/tensor.h"

namespace bitlane {

// Within these limits, rows, columns and chunks can all be indexed in 32 bits.
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;
inline constexpr std::int64_t kMaxStride = (std::int64_t{1} << 30) - 1;
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 35;

inline constexpr std::initializer_list<DType> k16Bit{DType::kFloat16, DType::kBFloat16};
inline constexpr std::initializer_list<DType> kAnyFloat{DType::kFloat32, DType::kFloat16,
                                                        DType::kBFloat16};

inline void check_range(const char* name, std::int64_t value, std::int64_t lowest,
                        std::int64_t highest) {
  require(value >= lowest && value <= highest, name, " must be from ", lowest, " to ", highest,
          ", got ", value);
}

/// A 2D view of a tensor, with all leading dimensions flattened into rows.
struct Matrix {
  void* data;
  DType dtype;
  std::int64_t rows;
  std::int64_t width;
  std::int64_t row_stride;
  std::int64_t column_stride;

  /// Returns the `count` rows that start at row `first`, as a tensor on `device`.
  [[nodiscard]] TensorView slice(std::int64_t first, std::int64_t count, Device device) const {
    return {static_cast<char*>(data) + first * row_stride * size_of(dtype),
            dtype,
            device,
            {count, width},
            {row_stride, column_stride}};
  }

  [[nodiscard]] Rows as_rows() const { return {data, static_cast<std::uint32_t>(row_stride)}; }
};

/// A tensor and its argument name for error messages. Each check throws if the tensor fails it.
class Argument {
 public:
  Argument() = default;
  Argument(const char* name, const TensorView& view) : name_(name), view_(&view) {}

  [[nodiscard]] const char* name() const { return name_; }
  const TensorView& operator*() const { return *view_; }
  const TensorView* operator->() const { return view_; }

  const Argument& check_dtype(std::initializer_list<DType> allowed) const;
  const Argument& check_rank(int lowest, int highest) const;
  const Argument& check_rank(int exact) const { return check_rank(exact, exact); }
  const Argument& check_shape(const Extents& expected) const;
  /// Checks that dimension `axis` is a positive multiple of `divisor`, and at most `kMaxWidth`.
  const Argument& check_multiple(int axis, std::int64_t divisor) const;

  /// Checks that the rows are equally spaced and within the size limits, and returns the 2D view.
  Matrix check_matrix() const;
  /// Like `check_matrix`, but each row must also be contiguous, overlap no other row, and be
  /// aligned to `alignment` bytes.
  Matrix check_rows(int alignment = 16) const;
  /// Like `check_rows`, but there must also be no padding between rows.
  Matrix check_contiguous(int alignment = 16) const;

 private:
  const char* name_ = nullptr;
  const TensorView* view_ = nullptr;
};

/// Registers all tensors of one call. They must be on the same device, and an output must not
/// overlap another tensor or itself.
class Operands {
 public:
  Argument add_input(const char* name, const TensorView& view) { return add(name, view, false); }
  Argument add_output(const char* name, const TensorView& view) { return add(name, view, true); }

  Argument add(const char* name, const TensorView& view, bool is_output);
  /// Adds an input that is read element-wise as `output` is written, and so may alias it exactly.
  Argument add_aliasable_input(const char* name, const TensorView& view, const TensorView& output) {
    const bool is_alias = view.data == output.data && view.strides == output.strides &&
                          view.dtype == output.dtype && view.device == output.device;
    return is_alias ? Argument(name, view) : add_input(name, view);
  }

  [[nodiscard]] Device device() const { return entries_[0].argument->device; }

 private:
  struct Entry {
    Argument argument;
    std::uintptr_t begin;
    std::uintptr_t end;
    bool is_output;
  };

  std::array<Entry, 20> entries_;
  int count_ = 0;
};

}  // namespace bitlane
