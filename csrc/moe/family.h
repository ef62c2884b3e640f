#pragma once

#include "runtime/family.h"

namespace bitlane::moe_layer {

extern Family family;

}  // namespace bitlane::moe_layer
