#include "bitlane/producers.h"
#include "producers/run.h"
#include "producers/unpack.h"
#include "validation/weight_checks.h"

namespace bitlane {
namespace {

using namespace producers;

constexpr PartNames kWeightNames{"weight", "codes", "scales", "global_scale"};

void run_on_host(const WeightPlan& plan) {
  plan.to_params([](const auto& params) { producers::run_on_host(params); });
}

/// Runs `work`, which has no variants and needs a single pass.
template <class Work>
void run_once(const Work& work, Device device, [[maybe_unused]] Stream stream) {
  if (!device.is_cuda()) return run_on_host(work);
  const GpuScope scope(device);
  get_family().require_support(scope.gpu());
  if constexpr (BITLANE_KERNEL_SHARDS > 0) launch(work, scope.gpu(), stream);
}

/// The producers treat each matrix of a 4-bit weight as activations with linear scales. For each
/// matrix, this calls `visit(matrix_values, matrix)`, where `matrix_values` is the matching row
/// range of `values`.
template <class Visit>
void for_each_matrix(const Weight& weight, const CheckedWeight& checked, const Matrix& values,
                     Visit visit) {
  const Device device = weight.codes.device;
  const Matrix scales = checked.scales.check_matrix();
  for (std::int64_t index = 0; index < checked.groups * checked.parts; ++index) {
    const auto slice_rows = [&](const Matrix& stacked) {
      return stacked.slice(index * checked.part_rows, checked.part_rows, device);
    };
    Activations matrix{.data = slice_rows(checked.codes),
                       .format = weight.format,
                       .scales = slice_rows(scales),
                       .layout = ScaleLayout::kLinear,
                       .rotated = weight.rotated};
    if (checked.global_scales != nullptr) {
      matrix.global_scale =
          TensorView::dense(checked.global_scales + index, DType::kFloat32, device, {1});
    }
    visit(slice_rows(values), matrix);
  }
}

}  // namespace

void quantize_weight(const TensorView& w, const Weight& out, Stream stream, bool calibrated) {
  Operands operands;
  const Argument input = operands.add_input("w", w).check_dtype(kAnyFloat);
  check_weight_shape(input, out.format, out.gated);
  require(!out.in_cells, "out must be in the row-major layout, got the repacked layout");
  const CheckedWeight weight = check_weight(operands, out, kOutNames, true);
  require(weight.shape == w.shape, "out must have shape ", w.shape, ", got ", weight.shape);
  if (is_4_bit(out.format)) {
    for_each_matrix(out, weight, input.check_rows(),
                    [&](const TensorView& values, const Activations& matrix) {
                      GlobalScale scale = DynamicScale{};
                      if (calibrated)
                        scale = matrix.global_scale ? GlobalScale(*matrix.global_scale) : 1.0F;
                      quantize(values, {matrix, scale}, stream);
                    });
    return;
  }
  run_once(WeightPlan{.dtype = w.dtype,
                      .w = input.check_rows().as_rows(),
                      .sink = {weight.codes.as_rows(),
                               weight.scales.check_rows(sizeof(float)).as_rows()},
                      .matrix_count = to_uint32(weight.groups * weight.parts),
                      .rows = to_uint32(weight.part_rows),
                      .width = to_uint32(weight.k)},
           operands.device(), stream);
}

void reorder(const Weight& weight, const Weight& out, Stream stream) {
  const bool to_repacked = out.in_cells.has_value();
  require(is_4_bit(weight.format) && weight.in_cells.has_value() != to_repacked,
          "weight must be 4-bit, and exactly one of weight and out must be in the repacked layout");
  const auto remove_global_scale = [](Weight copy) {
    copy.global_scale.reset();
    return copy;
  };
  const Weight source_weight = remove_global_scale(weight);
  const Weight target_weight = remove_global_scale(out);
  Operands operands;
  const CheckedWeight source = check_weight(operands, source_weight, kWeightNames, false);
  const CheckedWeight target = check_weight(operands, target_weight, kOutNames, true);
  require(source.shape == target.shape && weight.format == out.format && weight.gated == out.gated,
          "out must have the format and gating of weight, and shape ", source.shape, ", got ",
          target.shape);
  const CheckedWeight& rows = to_repacked ? source : target;
  run_once(
      RepackParams{.codes = rows.codes.as_rows(),
                   .scales = formats::Fp4Scales::make_linear(rows.scales.check_matrix().as_rows()),
                   .weight_tiles = static_cast<formats::Fp4WeightTile*>(
                       (to_repacked ? target_weight : source_weight).codes.data),
                   .matrix_count = to_uint32(rows.groups * rows.parts),
                   .rows = to_uint32(rows.part_rows),
                   .blocks_per_row = to_uint32(rows.k / kChunkSize),
                   .to_repacked = to_repacked},
      operands.device(), stream);
}

void producers::unpack_weight_tiles(formats::Fp4WeightTile* weight_tiles, int rows, int k,
                                    const Fp4Source& out, Device device, Stream stream) {
  run_once(RepackParams{.codes = out.codes,
                        .scales = out.scales,
                        .weight_tiles = weight_tiles,
                        .matrix_count = 1,
                        .rows = to_uint32(rows),
                        .blocks_per_row = to_uint32(k / kChunkSize),
                        .to_repacked = false},
           device, stream);
}

void dequantize(const Weight& weight, const TensorView& out, Stream stream) {
  require(!weight.in_cells, "weight must be in the row-major layout, got the repacked layout");
  Operands operands;
  const CheckedWeight checked = check_weight(operands, weight, kWeightNames, false);
  const Output output = check_output_spec(operands, {{out}}, checked.shape, kAnyFloat);
  if (is_4_bit(weight.format)) {
    for_each_matrix(weight, checked, Argument("out", out).check_matrix(),
                    [&](const TensorView& values, const Activations& matrix) {
                      dequantize(matrix, values, stream);
                    });
    return;
  }
  const Matrix scales = checked.scales.check_matrix();
  run(ElementwisePlan{Fp8Source{checked.codes.as_rows(),
                                scales.as_rows(),
                                to_uint32(scales.column_stride),
                                {to_uint32(checked.part_rows), formats::Fp8Block::kSize}},
                      output, to_uint32(checked.codes.rows), to_uint32(checked.k)},
      operands.device(), stream);
}

}  // namespace bitlane
