#pragma once

#include <cstdint>
#include <type_traits>

#include "bitlane/core/arena.h"
#include "bitlane/gemm/cutlass/cutlass_gemm.cuh"
#include "bitlane/gemm/problem.h"

namespace bitlane::gemm::collective {

/// The device arrays from which CUTLASS's grouped kernel reads each group's problem shape,
/// pointers, strides and scale layouts.
template <class GemmTraits>
class GroupTables {
  using Kernel = typename GemmTraits::Kernel;
  using Code = typename GemmTraits::Code;
  using Out = typename GemmTraits::Out;
  using GroupShape = typename Kernel::ProblemShape::UnderlyingProblemShape;
  using InputStride = typename Kernel::InternalStrideA;
  using OutputStride = typename Kernel::InternalStrideD;
  using Scales = typename GemmTraits::Scales;
  static_assert(std::is_same_v<InputStride, typename Kernel::InternalStrideB>);

  struct OperandArrays {
    const Code** codes;
    InputStride* strides;
    const float** scales;
  };

 public:
  GroupTables(Arena& arena, int group_count)
      : group_count_(group_count),
        group_shapes_(arena.allocate<GroupShape>(group_count)),
        a_(allocate_operand_arrays(arena, group_count)),
        b_(allocate_operand_arrays(arena, group_count)),
        a_layouts_(arena.allocate<typename Scales::LayoutSFA>(group_count)),
        b_layouts_(arena.allocate<typename Scales::LayoutSFB>(group_count)),
        output_pointers_(arena.allocate<Out*>(group_count)),
        output_strides_(arena.allocate<OutputStride>(group_count)) {}

  /// Writes the entries of `group`, which covers `row_count` rows from `first_row`. CUTLASS skips a
  /// group whose `row_count` is 0.
  CUTE_HOST_DEVICE void set_group(const Problem& problem, int group, int first_row,
                                  int row_count) const {
    const int column_count = problem.shape.n * problem.shape.parts;
    const GroupShape group_shape{row_count, column_count, problem.shape.k};
    const auto set_operand = [&](const OperandArrays& operand, const Rows& codes, std::uint32_t row,
                                 const ScaleMatrix& scales, int scale_row) {
      operand.codes[group] = codes.at<const Code>(row, 0);
      operand.strides[group] = make_row_major_stride<InputStride>(codes.stride);
      operand.scales[group] =
          scales.data + group * scales.group_stride + scale_row * scales.row_stride;
    };
    group_shapes_[group] = group_shape;
    set_operand(a_, problem.a, first_row, problem.a_scale, first_row);
    set_operand(b_, problem.b, group * column_count, problem.b_scale, 0);
    a_layouts_[group] = Scales::tile_atom_to_shape_SFA(group_shape);
    b_layouts_[group] = Scales::tile_atom_to_shape_SFB(group_shape);
    const Rows& out = problem.epilogue_params.output.data;
    output_pointers_[group] = out.at<Out>(first_row, 0);
    output_strides_[group] = make_row_major_stride<OutputStride>(out.stride);
  }

  /// Returns the kernel arguments. The group sizes are unknown on the host, so CUTLASS launches one
  /// CTA per SM.
  [[nodiscard]] typename Kernel::Arguments make_arguments(const Gpu& gpu) const {
    return {
        cutlass::gemm::GemmUniversalMode::kGrouped,
        {group_count_, group_shapes_, nullptr},
        {a_.codes, a_.strides, b_.codes, b_.strides, a_.scales, a_layouts_, b_.scales, b_layouts_},
        {{}, nullptr, nullptr, output_pointers_, output_strides_},
        make_hardware_info(gpu)};
  }

 private:
  static OperandArrays allocate_operand_arrays(Arena& arena, int group_count) {
    return {arena.allocate<const Code*>(group_count), arena.allocate<InputStride>(group_count),
            arena.allocate<const float*>(group_count)};
  }

  int group_count_;
  GroupShape* group_shapes_;
  OperandArrays a_;
  OperandArrays b_;
  typename Scales::LayoutSFA* a_layouts_;
  typename Scales::LayoutSFB* b_layouts_;
  Out** output_pointers_;
  OutputStride* output_strides_;
};

}  // namespace bitlane::gemm::collective
