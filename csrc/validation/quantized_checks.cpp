#include "validation/quantized_checks.h"

#include "bitlane/formats/fp4.h"
#include "bitlane/formats/fp8_block.h"

namespace bitlane {

using formats::Fp4Scales;
using formats::Fp8Block;
using formats::kFp4BlockSize;

namespace {

constexpr std::initializer_list<DType> kFp4ScaleTypes{DType::kUInt8, DType::kFloat8E4M3};

bool is_contiguous(const TensorView& view) {
  std::int64_t stride = 1;
  for (int axis = view.shape.rank() - 1; axis >= 0; stride *= view.shape[axis--]) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
  }
  return true;
}

Matrix check_fp4_scales(const Argument& scales, ScaleLayout layout, const Matrix& data,
                        const Extents& shape) {
  if (layout == ScaleLayout::kLinear) return check_linear_fp4_scales(scales, shape);
  scales.check_dtype(kFp4ScaleTypes);
  const std::int64_t blocks = shape[-1] / kFp4BlockSize;
  const std::int64_t bytes = Fp4Scales::get_swizzled_size(data.rows, blocks);
  require(scales->shape.product() >= bytes, scales.name(),
          " is swizzled, so it must have at least ", bytes, " bytes, got shape ", scales->shape);
  require(bytes == 0 ||
              (is_contiguous(*scales) && reinterpret_cast<std::uintptr_t>(scales->data) % 16 == 0),
          scales.name(), " must be contiguous and aligned to 16 bytes");
  return {scales->data, scales->dtype, data.rows, blocks, 0, 1};
}

void check_components(const Activations& activations, const PartNames& names) {
  const Format format = activations.format;
  const bool has_blocks = format == Format::kFp8Block || is_4_bit(format);
  require(
      activations.scales.has_value() == has_blocks, names.scales,
      has_blocks ? " must be a tensor in this format, got none" : " must be none in this format");
  require(!activations.global_scale || format == Format::kFp8 || is_4_bit(format),
          names.global_scale, " must be none in this format");
  require(!activations.rotated || is_4_bit(format), names.whole,
          " can only be rotated in a 4-bit format");
}

}  // namespace

Fp4Scales CheckedActivations::get_fp4_scales(ScaleLayout layout) const {
  if (layout == ScaleLayout::kLinear) return Fp4Scales::make_linear(scales.as_rows());
  return Fp4Scales::make_swizzled(scales.data, scales.width);
}

CheckedActivations check_activations(Operands& operands, const Activations& activations,
                                     const PartNames& names, bool is_output, const Extents* shape) {
  check_components(activations, names);
  const Format format = activations.format;
  const int packing_factor = is_4_bit(format) ? 2 : 1;
  const Argument data = operands.add(format == Format::kUnquantized ? names.whole : names.codes,
                                     activations.data, is_output);
  if (format != Format::kUnquantized)
    data.check_dtype({is_4_bit(format) ? DType::kUInt8 : DType::kFloat8E4M3});
  if (shape != nullptr) data.check_shape(shape->with(-1, (*shape)[-1] / packing_factor));
  data.check_multiple(-1, format == Format::kUnquantized ? 8 : 16 / packing_factor);

  CheckedActivations checked{.shape = data->shape.with(-1, data->shape[-1] * packing_factor),
                             .data = data.check_rows(16 / packing_factor),
                             .scales = {},
                             .global_scale = nullptr};
  if (activations.global_scale) {
    checked.global_scale =
        check_scalar(operands.add(names.global_scale, *activations.global_scale, is_output));
    checked.scales.data = checked.global_scale;
  } else {
    require(is_output || format != Format::kFp8, names.global_scale,
            " must be a tensor in static FP8, got none");
  }
  if (!activations.scales) return checked;

  const Argument scales = operands.add(names.scales, *activations.scales, is_output);
  if (is_4_bit(format)) {
    checked.scales = check_fp4_scales(scales, activations.layout, checked.data, checked.shape);
  } else {
    scales.check_dtype({DType::kFloat32})
        .check_shape(checked.shape.with(-1, ceil_div(checked.shape[-1], Fp8Block::kSize)));
    checked.scales = is_output ? scales.check_rows(sizeof(float)) : scales.check_matrix();
  }
  return checked;
}

Matrix check_linear_fp4_scales(const Argument& scales, const Extents& shape) {
  return scales.check_dtype(kFp4ScaleTypes)
      .check_shape(shape.with(-1, shape[-1] / kFp4BlockSize))
      .check_rows(1);
}

producers::Fp4Source make_fp4_source(const Activations& x, const CheckedActivations& checked) {
  return {checked.data.as_rows(), checked.get_fp4_scales(x.layout), checked.global_scale,
          x.format == Format::kE0m3 ? formats::E0M3::kTable : formats::E2M1::kTable, x.rotated};
}

float* check_scalar(const Argument& argument) {
  argument.check_dtype({DType::kFloat32});
  require(argument->shape.product() == 1, argument.name(), " must have one element, got shape ",
          argument->shape);
  return static_cast<float*>(argument->data);
}

}  // namespace bitlane
