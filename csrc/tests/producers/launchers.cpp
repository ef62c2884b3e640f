// Calls the producers through the C++ API. test_cpp_launchers.py compares the results with those
// of the Python API.
#include "bitlane/producers.h"

extern "C" void launch_producer(int case_index, int ordinal, void* x_data, void* vector_data,
                                void* codes, void* scales, void* global_scale) {
  using namespace bitlane;
  const auto make_view = [&](void* data, DType dtype, const Extents& shape) {
    return TensorView::dense(data, dtype, Device{ordinal}, shape);
  };
  const TensorView x = make_view(x_data, DType::kFloat16, {36, 208});
  const TensorView vector = make_view(vector_data, DType::kFloat16, {208});
  OutputSpec out{{.data = make_view(codes, DType::kUInt8, {36, 104}),
                  .format = Format::kE0m3,
                  .scales = make_view(scales, DType::kUInt8, {2048}),
                  .global_scale = make_view(global_scale, DType::kFloat32, {1}),
                  .rotated = true},
                 DynamicScale{}};
  switch (case_index) {
    case 0:
      return quantize(x, out, nullptr);
    case 1:
      out.channel_scale = vector;
      return activation(x, Activation::kRelu2, out, nullptr);
    case 2:
      return gated_activation({x}, Activations{x}, Activation::kGeluTanh, out, nullptr);
    case 3:
      return norm({.x = x, .weight = vector, .one_plus_weight = true, .scale = x}, out, nullptr);
    case 4:
      return norm({.x = x,
                   .subtract_mean = true,
                   .eps = 1e-5F,
                   .weight = vector,
                   .bias = vector,
                   .shift = vector},
                  out, nullptr);
    default:
      out.tensor.data = make_view(codes, DType::kUInt8, {1, 1, 1, 36, 104});
      channel_norm({.x = make_view(x_data, DType::kFloat16, {1, 208, 1, 1, 36}),
                    .weight = vector,
                    .silu = true},
                   out, nullptr);
  }
}
