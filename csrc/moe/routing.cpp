#include <algorithm>

#include "bitlane/moe.h"
#include "moe/family.h"
#include "moe/launch.h"
#include "moe/validation.h"
#include "producers/output_spec.h"

namespace bitlane {
namespace {

moe_layer::RouteParams make_checked_params(const RouteArguments& arguments) {
  Operands operands;
  const Argument logits = operands.add_input("logits", arguments.logits).check_dtype(kAnyFloat);
  const Matrix rows = logits.check_rows(size_of(logits->dtype));
  check_range("the last dimension of logits", rows.width, 1, kMaxRoutedExperts);
  const Argument weights =
      operands.add_output("topk_weights", arguments.topk_weights).check_dtype(kAnyFloat);
  const std::int64_t top_k = weights.check_matrix().width;
  check_range("top_k", top_k, 1, std::min(rows.width, kMaxRoutedTopK));
  weights.check_shape(logits->shape.with(-1, top_k));
  const Argument ids = operands.add_output("topk_ids", arguments.topk_ids);
  ids.check_dtype({DType::kInt64}).check_shape(weights->shape).check_rows(sizeof(std::int64_t));
  return {.logits = rows.as_rows(),
          .weights = weights.check_rows(size_of(weights->dtype)).as_rows(),
          .weight_encoding = producers::get_encoding(weights->dtype),
          .ids = moe_layer::check_topk_tensor(ids).as_rows(),
          .tokens = static_cast<int>(rows.rows),
          .experts = static_cast<int>(rows.width),
          .top_k = static_cast<int>(top_k),
          .normalize = arguments.normalize};
}

}  // namespace

void validate(const RouteArguments& arguments) { make_checked_params(arguments); }

void route(const RouteArguments& arguments, [[maybe_unused]] Stream stream) {
  const moe_layer::RouteParams params = make_checked_params(arguments);
  const Device device = arguments.logits.device;
  require(device.is_cuda(), "routing in C++ needs CUDA tensors, got ", device);
  if (params.tokens == 0) return;
  const GpuScope scope(device);
  moe_layer::family.require_support(scope.gpu());
  if constexpr (BITLANE_KERNEL_SHARDS > 0) {
    moe_layer::launch_route(params, arguments.logits.dtype, scope.gpu(), stream);
  }
}

}  // namespace bitlane
