#include "producers/output_spec.h"

#include <cmath>

#include "producers/plans.h"
#include "validation/quantized_checks.h"

namespace bitlane::producers {

Encoding get_encoding(DType dtype) {
  if (dtype == DType::kFloat32) return Encoding::kFloat32;
  return dtype == DType::kFloat16 ? Encoding::kFloat16 : Encoding::kBFloat16;
}

namespace {

Encoding get_tensor_encoding(const Activations& tensor) {
  switch (tensor.format) {
    case Format::kUnquantized:
      return get_encoding(tensor.data.dtype);
    case Format::kFp8Block:
      return Encoding::kFp8Block;
    case Format::kFp8:
      return Encoding::kFp8;
    case Format::kNvfp4:
      return Encoding::kE2M1;
    case Format::kE0m3:
      return Encoding::kE0M3;
  }
  fail("out has an unknown format, ", static_cast<int>(tensor.format));
}

GlobalScaleAccess check_global_scale(Operands& operands, const OutputSpec& out, float* copy) {
  const Format format = out.tensor.format;
  const bool is_required = format == Format::kFp8 || is_4_bit(format);
  require(std::holds_alternative<std::monostate>(out.global_scale) != is_required,
          is_required ? "global_scale must be given for this format: a number, a tensor or dynamic"
                      : "global_scale is only for static FP8 and the 4-bit formats");
  const float fp4_max =
      format == Format::kE0m3 ? formats::E0M3::kMaxValue : formats::E2M1::kMaxValue;
  GlobalScaleAccess access{.source = nullptr,
                           .copy = copy,
                           .constant = 1,
                           .min_scale = is_4_bit(format) ? 0x1p-100F : 1e-12F,
                           .format_max = formats::E4M3::kMax * (is_4_bit(format) ? fp4_max : 1),
                           .dynamic = std::holds_alternative<DynamicScale>(out.global_scale)};
  if (access.dynamic) {
    require(copy != nullptr, "out.global_scale must be a tensor to receive a dynamic scale");
    access.source = copy;
  } else if (const auto* constant = std::get_if<float>(&out.global_scale)) {
    require(*constant > 0 && std::isfinite(*constant),
            "global_scale must be positive and finite, got ", *constant);
    access.constant = *constant;
  } else if (const auto* calibrated = std::get_if<TensorView>(&out.global_scale)) {
    const bool in_place = copy != nullptr && calibrated->data == copy;
    access.source = check_scalar(in_place ? Argument("global_scale", *calibrated)
                                          : operands.add_input("global_scale", *calibrated));
    if (in_place) access.copy = nullptr;
  }
  return access;
}

}  // namespace

Output check_output_spec(Operands& operands, const OutputSpec& out, const Extents& shape,
                         std::initializer_list<DType> unquantized_dtypes) {
  const Activations& tensor = out.tensor;
  if (tensor.format == Format::kUnquantized)
    Argument("out", tensor.data).check_dtype(unquantized_dtypes);
  const CheckedActivations checked = check_activations(operands, tensor, kOutNames, true, &shape);
  // The kernels index chunks with 31 bits, after padding each row to whole scale blocks.
  require(checked.data.rows * round_up(shape[-1], formats::Fp8Block::kSize) < kMaxElements,
          "out must have fewer than ", kMaxElements, " elements in rows padded to 128, got shape ",
          shape);

  Output output{.encoding = get_tensor_encoding(tensor),
                .rotated = tensor.rotated,
                .is_native = false,
                .data = checked.data.as_rows(),
                .scales = checked.get_fp4_scales(is_4_bit(tensor.format) ? tensor.layout
                                                                         : ScaleLayout::kLinear),
                .padding = {},
                .channel_scale = {},
                .global_scale = check_global_scale(operands, out, checked.global_scale)};
  if (output.scales.is_swizzled())
    output.padding = {to_uint32(checked.data.rows), to_uint32(checked.scales.width)};
  if (out.channel_scale) {
    const Argument factors = operands.add_input("channel_scale", *out.channel_scale);
    output.channel_scale = {
        factors.check_dtype(kAnyFloat).check_shape({shape[-1]}).check_rows().as_rows(),
        get_encoding(factors->dtype)};
  }
  return output;
}

}  // namespace bitlane::producers
