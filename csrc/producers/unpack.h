#pragma once

#include "bitlane/core/tensor.h"
#include "bitlane/formats/fp4_weight_tile.h"
#include "bitlane/producers/sources.h"

namespace bitlane::producers {

/// Writes code * block scale to every row of `out`. Both 16-bit types represent it exactly.
void unpack(Fp4Source source, const TensorView& out, Stream stream);

/// Converts one matrix from the repacked layout into the code and scale buffers that `out` points
/// to. Padding in those buffers is not written.
void unpack_weight_tiles(formats::Fp4WeightTile* weight_tiles, int rows, int k,
                         const Fp4Source& out, Device device, Stream stream);

}  // namespace bitlane::producers
