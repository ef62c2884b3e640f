// A plan is a validated call whose element types are run-time values. `to_params` converts it to
// typed kernel parameters for both the CPU and the GPU, and thereby determines which kernels are
// instantiated.
#pragma once

#include <cstdint>
#include <variant>

#include "bitlane/core/error.h"
#include "bitlane/producers/params.h"
#include "bitlane/producers/sources.h"
#include "runtime/element_types.h"
#include "runtime/with_constant.h"

namespace bitlane::producers {

struct ElementwisePlan {
  template <class Element>
  using Single = ActivatedSource<UnquantizedSource<Element>>;
  template <class Element>
  using Gated = GatedSource<UnquantizedSource<Element>>;

  std::variant<Single<formats::Float16>, Single<formats::BFloat16>, Single<formats::Float32>,
               Gated<formats::Float16>, Gated<formats::BFloat16>, GatedSource<Fp4Source>, Fp4Source,
               Fp8Source>
      source;
  Output output;
  std::uint32_t rows;
  std::uint32_t width;
  bool launches_dependents_early = false;

  template <class Run>
  void to_params(Run run) const {
    std::visit(
        [&]<class Source>(const Source& typed_source) {
          run(ElementwiseParams<Source>{typed_source, output, rows, width,
                                        launches_dependents_early});
        },
        source);
  }
};

struct RowPlan {
  DType dtype;
  NormOperands operands;
  Output output;
  std::uint32_t rows;
  std::uint32_t width;
  Norm norm;
  bool subtract_mean;

  template <class Run>
  void to_params(Run run) const {
    with_16_bit_type(dtype, [&]<class Element>(Element) {
      with_constant<2>(operands.residual.data != nullptr, [&](auto has_residual) {
        NormSource<Element, has_residual == 1> source{operands};
        source.writes_side_outputs = output.encoding != Encoding::kAmax;
        run(RowNormParams<decltype(source)>{source, output, rows, width, norm, subtract_mean});
      });
    });
  }
};

struct ChannelPlan {
  DType dtype;
  ChannelOperands operands;
  Output output;
  std::uint32_t rows;
  Norm norm;

  template <class Run>
  void to_params(Run run) const {
    with_16_bit_type(dtype, [&]<class Element>(Element) {
      with_constant<2>(operands.out.data != nullptr, [&](auto to_planes) {
        run(ChannelNormParams<Element, to_planes == 1>{operands, output, rows, norm});
      });
    });
  }
};

struct WeightPlan {
  DType dtype;
  Rows w;
  Fp8BlockSink sink;
  std::uint32_t matrix_count;
  std::uint32_t rows;  ///< The row count of one matrix.
  std::uint32_t width;

  template <class Run>
  void to_params(Run run) const {
    with_float_type(dtype, [&]<class Element>(Element) {
      run(BlockParams<UnquantizedSource<Element>, Fp8BlockSink>{
          {w}, sink, matrix_count, rows, width});
    });
  }
};

/// `size` fits in 32 bits once its tensor has passed `Argument::matrix`.
inline std::uint32_t to_uint32(std::int64_t size) { return static_cast<std::uint32_t>(size); }

inline Norm check_norm(std::int64_t width, float eps) {
  require(eps >= 0 && eps < INFINITY, "eps must be finite and not negative, got ", eps);
  return {1.0F / static_cast<float>(width), eps};
}

}  // namespace bitlane::producers
