#pragma once

#include "bitlane/core/tensor.h"
#include "bitlane/formats/elements.h"

namespace bitlane {

/// Calls `callback(Element{})` with the element type of `dtype`, which must be fp16 or bf16.
template <class Callback>
void with_16_bit_type(DType dtype, Callback callback) {
  if (dtype == DType::kFloat16) {
    callback(formats::Float16{});
  } else {
    callback(formats::BFloat16{});
  }
}

/// Like `with_16_bit_type`, but `dtype` may also be fp32.
template <class Callback>
void with_float_type(DType dtype, Callback callback) {
  if (dtype == DType::kFloat32) {
    callback(formats::Float32{});
  } else {
    with_16_bit_type(dtype, callback);
  }
}

}  // namespace bitlane
