#include "bitlane/producers.h"
#include "producers/output_spec.h"
#include "producers/run.h"

namespace bitlane {
namespace {

using namespace producers;

constexpr std::int64_t kMaxNormWidth = 32768;

/// Validates the optional operands of a norm against `x`.
class TermValidator {
 public:
  TermValidator(Operands& operands, const TensorView& x, std::int64_t rows)
      : operands_(operands), x_(x), rows_(rows) {}

  [[nodiscard]] std::uint32_t get_rows_per_batch_item() const {
    return to_uint32(rows_per_batch_item_);
  }

  Term check_vector(const char* name, const std::optional<TensorView>& view) {
    if (!view) return {};
    return {{operands_.add_input(name, *view)
                 .check_dtype({x_.dtype})
                 .check_shape({x_.shape[-1]})
                 .check_rows()
                 .data,
             0}};
  }

  Rows check_output(const char* name, const std::optional<TensorView>& view) {
    if (!view) return {};
    return operands_.add_output(name, *view)
        .check_dtype({x_.dtype})
        .check_shape(x_.shape)
        .check_rows()
        .as_rows();
  }

  Term check_modulation(const char* name, const std::optional<TensorView>& view) {
    if (!view) return {};
    const Argument checked =
        operands_.add_input(name, *view).check_dtype({x_.dtype}).check_rank(1, Extents::kMaxRank);
    require(is_valid_modulation_shape(view->shape), name,
            " must have a row for each row of x, for each batch item, or ",
            "one for all. For x of shape ", x_.shape, ", got ", view->shape);
    // A broadcast axis (stride 0) repeats its rows, so it is treated as an axis of size 1.
    TensorView collapsed = *view;
    for (int axis = collapsed.shape.rank() - 2; axis >= 0 && rows_ > 0; --axis) {
      if (collapsed.shape[axis] > 1 && collapsed.strides[axis] != 0) break;
      collapsed.shape[axis] = 1;
    }
    const Matrix term = Argument(checked.name(), collapsed).check_rows();
    if (term.rows == 1) return {{term.data, 0}};
    if (term.rows == rows_ || rows_ == 0) return {term.as_rows()};
    require(rows_per_batch_item_ == 0 || rows_per_batch_item_ * term.rows == rows_, name,
            " must have the ", rows_ / std::max<std::int64_t>(rows_per_batch_item_, 1),
            " batch items of the other terms, got shape ", view->shape);
    rows_per_batch_item_ = rows_ / term.rows;
    return {term.as_rows(), true};
  }

 private:
  /// The last axis of `shape` must match that of x. Its leading axes, ignoring trailing axes of
  /// size 1, must be a prefix of those of x, or divide the rows of a 2D x into equal batch items.
  [[nodiscard]] bool is_valid_modulation_shape(const Extents& shape) const {
    int leading_rank = shape.rank() - 1;
    while (leading_rank > 0 && shape[leading_rank - 1] == 1) --leading_rank;
    if (shape[-1] != x_.shape[-1] || (leading_rank > 0 && leading_rank >= x_.shape.rank()))
      return false;
    if (x_.shape.rank() == 2 && leading_rank == 1 && shape[0] > 0) return rows_ % shape[0] == 0;
    for (int axis = 0; axis < leading_rank; ++axis) {
      if (shape[axis] != x_.shape[axis]) return false;
    }
    return true;
  }

  Operands& operands_;
  const TensorView& x_;
  std::int64_t rows_;
  std::int64_t rows_per_batch_item_ = 0;
};

}  // namespace

void norm(const NormArguments& arguments, const OutputSpec& out, Stream stream) {
  Operands operands;
  const TensorView& x = arguments.x;
  const Matrix rows =
      operands.add_input("x", x).check_dtype(k16Bit).check_multiple(-1, kChunkSize).check_rows();
  require(rows.width <= kMaxNormWidth, "the rows of x may have at most ", kMaxNormWidth,
          " elements, got shape ", x.shape);
  require(arguments.residual || !arguments.residual_gate, "residual_gate needs a residual");
  require(arguments.weight || !arguments.one_plus_weight, "one_plus_weight needs a weight");
  require(arguments.gate.has_value() == arguments.gate_out.has_value(),
          "gate and gate_out must be given together");

  TermValidator terms(operands, x, rows.rows);
  run(
      RowPlan{
          .dtype = x.dtype,
          .operands = {.x = rows.as_rows(),
                       .residual = terms.check_output("residual", arguments.residual),
                       .terms = {terms.check_modulation("residual_gate", arguments.residual_gate),
                                 terms.check_vector("weight", arguments.weight),
                                 terms.check_vector("bias", arguments.bias),
                                 terms.check_modulation("scale", arguments.scale),
                                 terms.check_modulation("shift", arguments.shift),
                                 terms.check_modulation("gate", arguments.gate)},
                       .gate_out = terms.check_output("gate_out", arguments.gate_out),
                       .rows_per_batch_item = terms.get_rows_per_batch_item(),
                       .one_plus_weight = arguments.one_plus_weight,
                       .writes_side_outputs = true},
          .output = check_output_spec(operands, out, x.shape, {x.dtype}),
          .rows = to_uint32(rows.rows),
          .width = to_uint32(rows.width),
          .norm = check_norm(rows.width, arguments.eps),
          .subtract_mean = arguments.subtract_mean},
      operands.device(), stream);
}

}  // namespace bitlane
