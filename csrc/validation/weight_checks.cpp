#include "validation/weight_checks.h"

#include "bitlane/formats/fp4_weight_tile.h"
#include "bitlane/formats/fp8_block.h"

namespace bitlane {
namespace {

using formats::Fp4WeightTile;

/// Returns the shape of `weight` in elements, and checks the rank of `codes`.
Extents get_logical_shape(const Argument& codes, const Weight& weight) {
  if (!weight.in_cells) {
    codes.check_rank(2, 3);
    return codes->shape.with(-1, codes->shape[-1] * (is_4_bit(weight.format) ? 2 : 1));
  }
  const auto [rows, k] = *weight.in_cells;
  return codes.check_rank(4, 5)->shape.rank() == 4 ? Extents{rows, k}
                                                   : Extents{codes->shape[0], rows, k};
}

void check_scales(const CheckedWeight& checked, Format format) {
  const Extents& shape = checked.shape;
  if (is_4_bit(format)) {
    check_linear_fp4_scales(checked.scales, shape);
    return;
  }
  constexpr int kBlock = formats::Fp8Block::kSize;
  checked.scales.check_dtype({DType::kFloat32})
      .check_shape(shape.with(-2, checked.parts * ceil_div(checked.part_rows, kBlock))
                       .with(-1, ceil_div(checked.k, kBlock)));
}

}  // namespace

Extents shape_in_cells(const Extents& shape, bool gated) {
  const std::int64_t parts = gated ? 2 : 1;
  const std::int64_t tiles_n = ceil_div(shape[-2] / parts, Fp4WeightTile::kSize);
  const std::int64_t tiles_k = ceil_div(shape[-1], Fp4WeightTile::kSize);
  constexpr std::int64_t kBytes = sizeof(Fp4WeightTile);
  return shape.rank() == 3 ? Extents{shape[0], parts, tiles_n, tiles_k, kBytes}
                           : Extents{parts, tiles_n, tiles_k, kBytes};
}

void check_weight_shape(const Argument& values, Format format, bool gated) {
  require(format == Format::kFp8Block || is_4_bit(format), values.name(),
          " must be in block FP8 or a 4-bit format");
  values.check_rank(2, 3).check_multiple(-1, 16).check_multiple(
      -2, (is_4_bit(format) ? 8 : 16) * (gated ? 2 : 1));
  if (values->shape.rank() == 3) values.check_multiple(-3, 1);
  require(!is_4_bit(format) || values->shape[-1] <= kMaxMixedInputK, "the rows of ", values.name(),
          " may have at most ", kMaxMixedInputK, " elements in 4 bits, got shape ", values->shape);
}

CheckedWeight check_weight(Operands& operands, const Weight& weight, const PartNames& names,
                           bool is_output) {
  const bool has_4_bit_codes = is_4_bit(weight.format);
  require(has_4_bit_codes || !(weight.global_scale || weight.rotated || weight.in_cells),
          names.whole,
          " can only have a global scale, a rotation or the repacked layout in a 4-bit format");
  require(weight.scales.has_value() != weight.in_cells.has_value(), names.scales,
          weight.in_cells ? " must be none in the repacked layout, got a tensor"
                          : " must be a tensor, got none");
  const Argument codes = operands.add(names.codes, weight.codes, is_output);
  codes.check_dtype({has_4_bit_codes ? DType::kUInt8 : DType::kFloat8E4M3});
  const Extents shape = get_logical_shape(codes, weight);
  const TensorView values = TensorView::dense(nullptr, codes->dtype, codes->device, shape);
  check_weight_shape({names.whole, values}, weight.format, weight.gated);

  const std::int64_t parts = weight.gated ? 2 : 1;
  const bool grouped = shape.rank() == 3;
  CheckedWeight checked{
      .shape = shape,
      .groups = grouped ? shape[0] : 1,
      .parts = parts,
      .part_rows = shape[-2] / parts,
      .k = shape[-1],
      .codes = weight.in_cells
                   ? codes.check_shape(shape_in_cells(shape, weight.gated)).check_contiguous()
                   : codes.check_rows(has_4_bit_codes ? 8 : 16),
      .scales = {},
      .global_scales = nullptr};
  if (weight.scales) {
    checked.scales = operands.add(names.scales, *weight.scales, is_output);
    check_scales(checked, weight.format);
  }
  if (weight.global_scale) {
    const Argument scales = operands.add(names.global_scale, *weight.global_scale, is_output);
    scales.check_dtype({DType::kFloat32})
        .check_shape(grouped ? Extents{shape[0], parts} : Extents{parts});
    checked.global_scales = static_cast<float*>(scales.check_contiguous(sizeof(float)).data);
  }
  return checked;
}

}  // namespace bitlane
