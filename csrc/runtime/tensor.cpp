#include "bitlane/core/tensor.h"

#include <algorithm>
#include <functional>
#include <ostream>
#include <utility>

#include "bitlane/core/error.h"

namespace bitlane {
namespace {

struct DTypeInfo {
  const char* name;
  int size;
};

// The entries are in the order of the `DType` enumerators.
constexpr DTypeInfo kDTypes[] = {{"float32", 4},
                                 {"float16", 2},
                                 {"bfloat16", 2},
                                 {"float8_e4m3fn", 1},
                                 {"uint8", 1},
                                 {"int32", 4},
                                 {"int64", 8},
                                 {"float64", 8},
                                 {"float8_e5m2", 1},
                                 {"int8", 1},
                                 {"a type that bitlane does not use", 1}};
static_assert(std::size(kDTypes) == std::to_underlying(DType::kOther) + 1);

}  // namespace

int size_of(DType dtype) { return kDTypes[std::to_underlying(dtype)].size; }

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << kDTypes[std::to_underlying(dtype)].name;
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.ordinal : stream << "cpu";
}

Extents::Extents(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
  require(rank_ <= kMaxRank, "a tensor may have at most ", kMaxRank, " dimensions, got ", rank_);
  std::ranges::copy(values, values_.begin());
}

Extents Extents::with(int axis, std::int64_t value) const {
  Extents result = *this;
  result[axis] = value;
  return result;
}

std::int64_t Extents::product() const {
  return std::ranges::fold_left(std::span(values_).first(rank_), std::int64_t{1},
                                std::multiplies());
}

std::ostream& operator<<(std::ostream& stream, const Extents& extents) {
  stream << '(';
  for (int axis = 0; axis < extents.rank(); ++axis)
    stream << (axis > 0 ? ", " : "") << extents[axis];
  return stream << (extents.rank() == 1 ? ",)" : ")");
}

TensorView TensorView::columns(std::int64_t first, std::int64_t count) const {
  return {static_cast<char*>(data) + first * strides[-1] * size_of(dtype), dtype, device,
          shape.with(-1, count), strides};
}

TensorView TensorView::dense(void* data, DType dtype, Device device, const Extents& shape) {
  Extents strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {data, dtype, device, shape, strides};
}

}  // namespace bitlane
