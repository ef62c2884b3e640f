#include "validation/checks.h"

#include <algorithm>
#include <sstream>

namespace bitlane {
namespace {

/// Returns the number of bytes from the first element of `view` to the end of its last element.
std::int64_t get_extent_in_bytes(const TensorView& view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] == 0) return 0;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  return (last + 1) * size_of(view.dtype);
}

}  // namespace

const Argument& Argument::check_dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::contains(allowed, view_->dtype)) return *this;
  std::ostringstream names;
  for (const DType& option : allowed) names << (&option == allowed.begin() ? "" : " or ") << option;
  fail(name_, " must have dtype ", names.str(), ", got ", view_->dtype);
}

const Argument& Argument::check_rank(int lowest, int highest) const {
  const int actual = view_->shape.rank();
  if (actual >= lowest && actual <= highest) return *this;
  if (lowest == highest)
    fail(name_, " must have ", lowest, " dimensions, got shape ", view_->shape);
  fail(name_, " must have ", lowest, " to ", highest, " dimensions, got shape ", view_->shape);
}

const Argument& Argument::check_shape(const Extents& expected) const {
  require(view_->shape == expected, name_, " must have shape ", expected, ", got ", view_->shape);
  return *this;
}

const Argument& Argument::check_multiple(int axis, std::int64_t divisor) const {
  check_rank(-axis, Extents::kMaxRank);
  const std::int64_t size = view_->shape[axis];
  require(size > 0 && size % divisor == 0 && size <= kMaxWidth, "dimension ", axis, " of ", name_,
          " must be a positive multiple of ", divisor, ", up to ", kMaxWidth, ", got shape ",
          view_->shape);
  return *this;
}

Matrix Argument::check_matrix() const {
  check_rank(1, Extents::kMaxRank);
  const auto& [data, dtype, device, shape, strides] = *view_;
  Matrix matrix{data, dtype, shape.with(-1, 1).product(), shape[-1], shape[-1], strides[-1]};
  require(matrix.rows <= kMaxRows && matrix.rows * matrix.width <= kMaxElements, name_,
          " may have at most ", kMaxRows, " rows and ", kMaxElements, " elements, got shape ",
          shape);

  // The strides of an empty tensor, and of a dimension of size 1, are arbitrary and ignored.
  if (matrix.rows == 0 || matrix.width == 1) matrix.column_stride = 1;
  std::int64_t inner_rows = 1;
  for (int axis = shape.rank() - 2; axis >= 0 && matrix.rows > 0; --axis) {
    if (shape[axis] == 1) continue;
    if (inner_rows == 1) matrix.row_stride = strides[axis];
    require(strides[axis] == inner_rows * matrix.row_stride, name_,
            " must have equally spaced rows, got shape ", shape, " with strides ", strides);
    inner_rows *= shape[axis];
  }
  require(matrix.row_stride <= kMaxStride &&
              matrix.column_stride <= kMaxStride / std::max<std::int64_t>(matrix.width - 1, 1),
          name_, " may span at most ", kMaxStride,
          " elements in a row and between rows, got strides ", strides);
  return matrix;
}

Matrix Argument::check_rows(int alignment) const {
  const Matrix rows = check_matrix();
  require(rows.column_stride == 1 && rows.row_stride >= rows.width, name_,
          " must have contiguous rows that do not overlap, got shape ", view_->shape,
          " with strides ", view_->strides);
  if (rows.rows == 0) return rows;
  const auto offset = reinterpret_cast<std::uintptr_t>(rows.data) % alignment;
  require(offset == 0, name_, " must be aligned to ", alignment, " bytes, but starts ", offset,
          " bytes past a boundary");
  const std::int64_t pitch = rows.row_stride * size_of(rows.dtype);
  require(pitch % alignment == 0, "the rows of ", name_, " must be aligned to ", alignment,
          " bytes, but are ", pitch, " bytes apart");
  return rows;
}

Matrix Argument::check_contiguous(int alignment) const {
  const Matrix dense = check_rows(alignment);
  require(dense.row_stride == dense.width, name_, " must be contiguous, got shape ", view_->shape,
          " with strides ", view_->strides);
  return dense;
}

Argument Operands::add(const char* name, const TensorView& view, bool is_output) {
  const auto begin = reinterpret_cast<std::uintptr_t>(view.data);
  const Entry added{{name, view}, begin, begin + get_extent_in_bytes(view), is_output};
  for (int index = 0; index < count_; ++index) {
    const Entry& other = entries_[index];
    require(view.device == other.argument->device, name, " must be on the device of ",
            other.argument.name(), ", ", other.argument->device, ", got ", view.device);
    const bool overlaps = std::max(added.begin, other.begin) < std::min(added.end, other.end);
    require(!overlaps || !(is_output || other.is_output), name, " must not overlap ",
            other.argument.name(), " in memory");
  }
  entries_.at(count_++) = added;
  return added.argument;
}

}  // namespace bitlane
