#pragma once

#include "bitlane/gemm.h"
#include "gemm/plan.h"

namespace bitlane::gemm {

Plan make_plan(const LinearArguments& arguments);
Plan make_plan(const IndexedGemmArguments& arguments, Stream stream);
Plan make_plan(const MaskedGemmArguments& arguments);

}  // namespace bitlane::gemm
