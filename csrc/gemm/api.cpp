#include "bitlane/gemm.h"
#include "gemm/families.h"
#include "gemm/validation.h"

namespace bitlane {
namespace {

void run_gemm(gemm::Plan plan, Format weight_format, const WorkspaceAllocator& workspace_allocator,
              Stream stream) {
  require(plan.device.is_cuda(), "GEMMs in C++ require CUDA tensors, got ", plan.device);
  if (plan.problem.shape.m == 0) return;
  const GpuScope scope(plan.device);
  const gemm::GemmFamily& family = gemm::get_gemm_family(weight_format);
  family.run(plan, family.select_kernel_config(plan, scope.gpu(), stream), workspace_allocator,
             scope, stream);
}

}  // namespace

void validate(const LinearArguments& arguments) { gemm::make_plan(arguments); }

void linear(const LinearArguments& arguments, Stream stream) {
  run_gemm(gemm::make_plan(arguments), arguments.weight.format, arguments.scratch, stream);
}

void validate(const IndexedGemmArguments& arguments, Stream stream) {
  gemm::make_plan(arguments, stream);
}

void indexed_gemm(const IndexedGemmArguments& arguments, Stream stream) {
  run_gemm(gemm::make_plan(arguments, stream), Format::kFp8Block, arguments.scratch, stream);
}

void validate(const MaskedGemmArguments& arguments) { gemm::make_plan(arguments); }

void masked_gemm(const MaskedGemmArguments& arguments, Stream stream) {
  run_gemm(gemm::make_plan(arguments), Format::kFp8Block, arguments.scratch, stream);
}

}  // namespace bitlane
