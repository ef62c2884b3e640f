#pragma once

#include <cutlass/numeric_types.h>

#include <type_traits>

#include "bitlane/formats/elements.h"

namespace bitlane::formats {

/// The CUTLASS type that corresponds to `Element`: fp32, fp16 or bf16.
template <class Element>
using CutlassType = std::conditional_t<
    std::is_same_v<Element, Float32>, float,
    std::conditional_t<std::is_same_v<Element, Float16>, cutlass::half_t, cutlass::bfloat16_t>>;

}  // namespace bitlane::formats
