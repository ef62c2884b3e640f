#include "conv/plan.h"
#include "gemm/operands.h"
#include "validation/weight_checks.h"

namespace bitlane::conv {
namespace {

/// CUTLASS's iterators compute element offsets with 32-bit arithmetic.
constexpr std::int64_t kMaxConvElements = std::int64_t{1} << 30;
constexpr std::int64_t kMaxStrideDilationPadding = 1024;
constexpr std::int64_t kMaxFilters = std::int64_t{1} << 21;
constexpr PartNames kPreviousNames{"previous", "previous.codes", "previous.scales",
                                   "previous.global_scale"};

/// Validates `x` and returns its shape in elements.
Extents check_input(Operands& operands, const Activations& x, const PartNames& names, DType element,
                    int rank) {
  require(x.format == Format::kUnquantized || is_4_bit(x.format), names.whole,
          " must be 16-bit or 4-bit, got ", gemm::get_format_name(x.format, false));
  const Argument data = Argument(names.whole, x.data).check_rank(rank + 2);
  const Extents shape = check_activations(operands, x, names, false).shape;
  if (x.format == Format::kUnquantized) data.check_dtype({element}).check_contiguous();
  return shape;
}

/// Validates the weight, sets `plan.problem.filter_count`, and returns the kernel size of each
/// axis.
ConvSizes check_filters(Operands& operands, const ConvArguments& arguments, Plan& plan) {
  const Weight& weight = arguments.weight;
  Problem& problem = plan.problem;
  ConvSizes kernel = arguments.kernel;
  if (weight.format == Format::kUnquantized) {
    const Argument filters = operands.add_input("weight", weight.codes)
                                 .check_dtype({plan.element})
                                 .check_rank(plan.rank + 2);
    filters.check_multiple(-plan.rank - 2, 8)
        .check_shape(filters->shape.with(-1, problem.channels));
    problem.filters = filters.check_contiguous().data;
    problem.filter_count = static_cast<int>(filters->shape[0]);
    kernel = {filters->shape[-4], filters->shape[-3], filters->shape[-2]};
  }
  if (plan.rank == 2) kernel[0] = 1;
  for (const std::int64_t size : kernel)
    check_range("each size of the kernel", size, 1, kMaxKernelExtent);
  const std::int64_t k = kernel[0] * kernel[1] * kernel[2] * problem.channels;
  if (weight.format != Format::kUnquantized) {
    require(is_4_bit(weight.format) && !weight.gated,
            "weight must be 16-bit, or 4-bit and not gated, got ", weight.gated ? "gated " : "",
            gemm::get_format_name(weight.format, weight.rotated));
    const Extents shape = check_weight(operands, weight, kWeightArgumentNames, false).shape;
    require(shape == Extents{shape[-2], k}, "with this kernel_size, weight must have shape ",
            Extents{shape[-2], k}, ", got ", shape);
    problem.filter_count = static_cast<int>(shape[0]);
  }
  check_range("the number of filters", problem.filter_count, 1, kMaxFilters);
  check_range("the size of weight", problem.filter_count * k, 1, kMaxConvElements);
  return kernel;
}

Axis make_axis(const ConvArguments& arguments, int index, std::int64_t input, std::int64_t kernel) {
  const std::int64_t stride = arguments.stride.at(index);
  const std::int64_t dilation = arguments.dilation.at(index);
  const std::int64_t padding = arguments.padding.at(index);
  check_range("each stride", stride, 1, kMaxStrideDilationPadding);
  check_range("each dilation", dilation, 1, kMaxStrideDilationPadding);
  check_range("each padding", padding, 0, kMaxStrideDilationPadding);
  const std::int64_t halo_size = (kernel - 1) * dilation;
  const bool causal = index == 0 && arguments.causal;
  require(!causal || padding == 0, "the padding of a causal time axis must be 0, got ", padding);
  const std::int64_t padded_size = input + (causal ? halo_size : 2 * padding);
  require(input > 0 && input <= kMaxConvElements && padded_size > halo_size,
          "each padded axis of x must cover the dilated kernel extent ", halo_size + 1,
          ", got size ", input, " with padding ", padding);
  return {.input = static_cast<int>(input),
          .kernel = static_cast<int>(kernel),
          .stride = static_cast<int>(stride),
          .dilation = static_cast<int>(dilation),
          .front_padding = static_cast<int>(causal ? halo_size : padding),
          .output = static_cast<int>((padded_size - halo_size - 1) / stride + 1)};
}

/// Validates `previous`, whose frames replace the front padding of the time axis in `plan`.
void check_previous(Operands& operands, const ConvArguments& arguments, const Activations& previous,
                    Plan& plan) {
  Axis& time = plan.problem.axes[0];
  require(arguments.causal, "previous needs a causal convolution");
  const Extents& x = arguments.x.data.shape;
  const int elements_per_entry = is_4_bit(previous.format) ? 2 : 1;
  operands.add_input("previous", previous.data)
      .check_shape(
          {x[0], time.front_padding, x[2], x[3], plan.problem.channels / elements_per_entry});
  for (const Activations* input : {&arguments.x, &previous}) {
    require(x[0] <= 1 || !is_4_bit(input->format) || input->layout == ScaleLayout::kLinear,
            "with previous and several batch items, 4-bit scales must have the linear layout");
  }
  if (previous.scales) {
    const Argument scales = operands.add_input(kPreviousNames.scales, *previous.scales);
    if (x[0] > 1) scales.check_shape(previous.data.shape.with(-1, plan.problem.channels / 16));
  }
  if (previous.global_scale)
    operands.add_input(kPreviousNames.global_scale, *previous.global_scale);
  Operands item_operands;
  const Activations first_item = get_batch_item(previous, 0);
  const Extents item = check_input(item_operands, first_item, kPreviousNames, plan.element, 3);
  require(item[-1] == plan.problem.channels, "previous must have ", plan.problem.channels,
          " channels, got ", item[-1]);
  time.input += time.front_padding;
  time.front_padding = 0;
}

}  // namespace

Activations get_batch_item(const Activations& batch, std::int64_t item) {
  if (batch.data.shape[0] <= 1) return batch;
  const auto select_item = [&](TensorView& view) {
    view.data = static_cast<char*>(view.data) + item * view.strides[0] * size_of(view.dtype);
    view.shape[0] = 1;
  };
  Activations item_view = batch;
  select_item(item_view.data);
  if (item_view.scales) select_item(*item_view.scales);
  return item_view;
}

Plan make_plan(const ConvArguments& arguments, int rank) {
  check_range("rank", rank, 2, 3);
  require(rank == 3 || !(arguments.causal || arguments.previous), "only conv3d can be causal");
  Operands operands;
  const bool is_unquantized = arguments.x.format == Format::kUnquantized;
  const DType element =
      Argument(is_unquantized ? "x" : "out", is_unquantized ? arguments.x.data : arguments.out)
          .check_dtype(k16Bit)
          ->dtype;
  const Extents x = check_input(operands, arguments.x, kXNames, element, rank);
  Plan plan{.rank = rank, .element = element, .problem = {}, .epilogue_params = {}};
  Problem& problem = plan.problem;
  problem.x = arguments.x.data.data;
  problem.batch = static_cast<int>(x[0]);
  problem.channels = static_cast<int>(x[-1]);
  const ConvSizes kernel = check_filters(operands, arguments, plan);

  Extents shape = x.with(-1, problem.filter_count);
  for (int index = 3 - rank; index < 3; ++index) {
    problem.axes.at(index) = make_axis(arguments, index, x[index - 4], kernel.at(index));
    shape[index - 4] = problem.axes.at(index).output;
  }
  if (arguments.previous) check_previous(operands, arguments, *arguments.previous, plan);
  const Extents staged_shape = rank == 3 ? x.with(1, problem.axes[0].input) : x;
  check_range("the size of x, with previous,", staged_shape.product(), 0, kMaxConvElements);

  const Matrix out = operands.add_output("out", arguments.out)
                         .check_dtype({element})
                         .check_shape(shape)
                         .check_contiguous();
  gemm::MultistageEpilogueParams& epilogue_params = plan.epilogue_params;
  epilogue_params.rows = static_cast<int>(out.rows);
  epilogue_params.columns = problem.filter_count;
  epilogue_params.alpha = epilogue_params.beta = 1;
  epilogue_params.activation = arguments.activation;
  epilogue_params.output.data = out.as_rows();
  if (arguments.residual) {
    const Argument residual =
        operands.add_aliasable_input("residual", *arguments.residual, arguments.out);
    epilogue_params.addend =
        residual.check_dtype({element}).check_shape(shape).check_rows().as_rows();
  }
  if (arguments.bias) {
    const Argument bias = operands.add_input("bias", *arguments.bias).check_dtype({element});
    epilogue_params.bias = bias.check_shape({out.width}).check_rows().as_rows();
  }
  return plan;
}

}  // namespace bitlane::conv
