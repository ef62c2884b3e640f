#pragma once

#include <array>
#include <cstdint>

#include "bitlane/core/gpu.h"
#include "bitlane/core/tensor.h"
#include "bitlane/producers/repacking.h"
#include "producers/plans.h"
#include "runtime/family.h"

namespace bitlane::producers {

/// The amount of work per thread in each kernel template.
struct Variant {
  const char* reason;
  int chunks;      ///< Chunks per thread in the element-wise kernel.
  int row_chunks;  ///< Chunks per thread in the row norm kernel.
  int positions;   ///< Video positions per thread in the channel norm kernel.
};

inline constexpr std::array kVariants{
    Variant{"One chunk or position per thread: lowest latency, for small inputs", 1, 1, 1},
    Variant{"Two chunks or positions per thread: more loads in flight", 2, 2, 2},
    Variant{
        "Three chunks per thread for norm widths such as 1152, or four positions for large videos",
        2, 3, 4},
    Variant{"Four chunks per thread: for norm rows wider than 16384", 2, 4, 4},
};

const Family& get_family();

/// Returns the forced variant if there is one, or else the heuristic's selection. Throws if the
/// forced variant cannot implement `plan`.
int select_variant(const ElementwisePlan& plan, const Gpu& gpu);
int select_variant(const RowPlan& plan, const Gpu& gpu);
int select_variant(const ChannelPlan& plan, const Gpu& gpu);

/// Returns the thread count for a row of `width` elements at `chunks` chunks per thread, rounded up
/// to whole groups of the lanes that share a blockwise FP8 scale.
inline std::uint32_t get_threads_per_row(std::uint32_t width, int chunks) {
  return round_up(ceil_div(width / kChunkSize, chunks), Fp8BlockSink::kChunksPerScale);
}

struct ProducerLaunchContext {
  int variant;
  Gpu gpu;
  Stream stream;
};

void launch(const ElementwisePlan& plan, const ProducerLaunchContext& launch_context);
void launch(const RowPlan& plan, const ProducerLaunchContext& launch_context);
void launch(const ChannelPlan& plan, const ProducerLaunchContext& launch_context);

// The weight quantization and repacking kernels have no variants.
void launch(const WeightPlan& plan, const Gpu& gpu, Stream stream);
void launch(const RepackParams& params, const Gpu& gpu, Stream stream);

}  // namespace bitlane::producers
