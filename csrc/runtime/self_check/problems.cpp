// The self-check: runs small problems through the public API, and compares them with CPU results.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "bitlane/core/variants.h"
#include "bitlane/gemm.h"
#include "bitlane/producers.h"
#include "runtime/element_types.h"
#include "runtime/kernel_set.h"
#include "runtime/self_check/side_stream.h"
#include "runtime/self_check/sizes.h"

namespace bitlane {
namespace self_check {
namespace {

using formats::E4M3;
using formats::Fp4Scales;

class MismatchError : public Error {
  using Error::Error;
};

template <class Element>
std::span<Element> get_elements(const TensorView& tensor) {
  return {static_cast<Element*>(tensor.data), static_cast<std::size_t>(tensor.shape.product())};
}

class Problems {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the inputs must be deterministic.
  explicit Problems(Device device) : side_stream_(device) {}

  /// Checks the FP4 conversion. Nearly every block of `x` contains a 6, so its scale is 1. The
  /// other values include the rounding ties and their neighboring floats.
  void check_encoder() {
    constexpr int kRows = 37;
    constexpr int kWidth = 208;
    const TensorView x =
        generate_tensor<float>(DType::kFloat32, {kRows, kWidth}, [&](std::size_t index) {
          const float value = static_cast<float>(sample_integer(49) - 24) / 4;
          return index % 17 == 0
                     ? 6
                     : std::nextafter(value, value * static_cast<float>(sample_integer(3)));
        });
    const auto allocate_quantized = [&] {
      return Activations{.data = allocate_host_tensor(DType::kUInt8, {kRows, kWidth / 2}),
                         .format = Format::kNvfp4,
                         .scales = allocate_host_tensor(DType::kUInt8, {kRows, kWidth / 16}),
                         .layout = ScaleLayout::kLinear};
    };
    const Activations expected = allocate_quantized();
    const Activations actual = allocate_quantized();
    const Activations out = upload(actual);
    quantize(x, {expected, 1.0F}, nullptr);
    quantize(side_stream_.upload(x), {out, 1.0F}, side_stream_.get());
    side_stream_.download(out.data, actual.data);
    if (!std::ranges::equal(get_elements<char>(actual.data), get_elements<char>(expected.data))) {
      throw MismatchError("the hardware FP4 conversion differs from the software encoder");
    }
  }

  void check_fp8() {
    const auto [rows, columns, parts, k, groups, first_row] = kFp8Shape;
    const auto make_codes = [&](const Extents& shape) {
      return generate_tensor<E4M3>(DType::kFloat8E4M3, shape, [&](std::size_t) {
        return formats::narrow<E4M3>(static_cast<float>(sample_integer(7) - 3));
      });
    };
    const Activations x{make_codes({rows, k}), Format::kFp8Block,
                        make_power_of_two_scales({rows, k / 128})};
    const Weight weight{make_codes({groups, columns, k}),
                        make_power_of_two_scales({groups, columns / 128, k / 128})};
    const TensorView offsets = generate_tensor<int>(
        DType::kInt32, {kFp8Shape.groups}, [](std::size_t group) { return kFp8Offsets.at(group); });
    const TensorView indices = generate_tensor<int>(DType::kInt32, {rows}, [](std::size_t row) {
      const auto group =
          std::ranges::upper_bound(kFp8Offsets, static_cast<int>(row)) - kFp8Offsets.begin();
      return group < kFp8Shape.groups ? static_cast<int>(group) : -1;
    });
    const std::vector<float> expected =
        compute_reference_gemm(kFp8Shape, x, weight, get_elements<int>(indices));

    const Activations a = upload(x);
    const Weight b = upload(weight);
    check_gemm_output("the grouped FP8 GEMM", kFp8Shape, DType::kFloat16, expected,
                      [&](const TensorView& out) {
                        linear({.x = a,
                                .weight = b,
                                .out = {{out}},
                                .offsets = side_stream_.upload(offsets),
                                .scratch = get_workspace_allocator()},
                               side_stream_.get());
                      });
    check_gemm_output("the indexed FP8 GEMM", kFp8Shape, DType::kBFloat16, expected,
                      [&](const TensorView& out) {
                        indexed_gemm({.a = a.data,
                                      .b = b.codes,
                                      .a_scale = a.scales.value(),
                                      .b_scale = b.scales.value(),
                                      .m_indices = side_stream_.upload(indices),
                                      .out = out,
                                      .scratch = get_workspace_allocator()},
                                     side_stream_.get());
                      });
  }

  void check_nvfp4() {
    const auto [rows, columns, parts, k, groups, first_row] = kNvfp4Shape;
    const auto make_bytes = [&](const Extents& shape, int lowest, int count, int step) {
      return generate_tensor<std::uint8_t>(
          DType::kUInt8, shape, [&](std::size_t) { return lowest + sample_integer(count) * step; });
    };
    const auto make_codes = [&](int count) {
      return make_bytes({count, kNvfp4Shape.k / 2}, 0, 256, 1);
    };
    // These E4M3 bytes encode scales from 0.5 to 1.5.
    const auto make_scales = [&](const Extents& shape) { return make_bytes(shape, 0x30, 4, 4); };
    const Activations x{make_codes(rows), Format::kNvfp4,
                        make_scales({Fp4Scales::get_swizzled_size(rows, k / 16)}),
                        make_scalar(0.25F)};
    const Weight weight{make_codes(columns), make_scales({columns, k / 16}), false, Format::kNvfp4,
                        make_scalar(0.125F)};
    std::vector<float> expected =
        compute_reference_gemm(kNvfp4Shape, x, weight, std::vector<int>(rows));

    Weight repacked_weight = weight;
    repacked_weight.codes =
        allocate_host_tensor(DType::kUInt8, shape_in_cells({columns, k}, false));
    repacked_weight.scales.reset();
    repacked_weight.in_cells = {columns, k};
    repacked_weight = upload(repacked_weight);
    reorder(upload(weight), repacked_weight, side_stream_.get());
    const auto make_launcher = [&](const std::optional<TensorView>& bias) {
      return [&, bias](const TensorView& out) {
        linear({.x = upload(x),
                .weight = repacked_weight,
                .out = {{out}},
                .bias = upload(bias),
                .scratch = get_workspace_allocator()},
               side_stream_.get());
      };
    };
    check_gemm_output("the NVFP4 GEMM", kNvfp4Shape, DType::kBFloat16, expected,
                      make_launcher(std::nullopt));

    const auto get_bias = [](std::size_t index) {
      return static_cast<float>(index % kNvfp4Shape.n % 13);
    };
    const TensorView bias = generate_tensor<formats::Float16>(
        DType::kFloat16, {columns},
        [&](std::size_t column) { return formats::narrow<formats::Float16>(get_bias(column)); });
    for (std::size_t index = 0; index < expected.size(); ++index)
      expected[index] += get_bias(index);
    check_gemm_output("the NVFP4 GEMM with a bias", kNvfp4Shape, DType::kFloat16, expected,
                      make_launcher(bias));
  }

 private:
  int sample_integer(int count) { return static_cast<int>(random_() % count); }

  /// Fills the tensor with 0xFF bytes, which are NaN in fp32, fp16, bf16 and E4M3.
  TensorView allocate_host_tensor(DType dtype, const Extents& shape) {
    void* data = host_buffers_.emplace_back(shape.product() * size_of(dtype), 0xFF).data();
    return TensorView::dense(data, dtype, Device{}, shape);
  }

  template <class Element, class Generator>
  TensorView generate_tensor(DType dtype, const Extents& shape, Generator generate_value) {
    const TensorView tensor = allocate_host_tensor(dtype, shape);
    std::size_t index = 0;
    for (Element& element : get_elements<Element>(tensor))
      element = static_cast<Element>(generate_value(index++));
    return tensor;
  }

  TensorView make_scalar(float value) {
    return generate_tensor<float>(DType::kFloat32, {1}, [=](std::size_t) { return value; });
  }

  TensorView make_power_of_two_scales(const Extents& shape) {
    return generate_tensor<float>(DType::kFloat32, shape,
                                  [&](std::size_t) { return std::exp2(-sample_integer(3)); });
  }

  std::optional<TensorView> upload(const std::optional<TensorView>& tensor) {
    return tensor ? std::optional(side_stream_.upload(*tensor)) : std::nullopt;
  }

  Activations upload(const Activations& x) {
    return {side_stream_.upload(x.data), x.format, upload(x.scales), upload(x.global_scale),
            x.layout};
  }

  Weight upload(Weight weight) {
    weight.codes = side_stream_.upload(weight.codes);
    weight.scales = upload(weight.scales);
    weight.global_scale = upload(weight.global_scale);
    return weight;
  }

  WorkspaceAllocator get_workspace_allocator() {
    return [this](std::size_t bytes) { return side_stream_.allocate(bytes); };
  }

  /// Computes the GEMM on the CPU. The operands are chosen so that every sum is exact in fp32.
  /// `groups` holds the group of each row, and rows of group -1 produce zeros.
  std::vector<float> compute_reference_gemm(const gemm::Shape& shape, const Activations& x,
                                            const Weight& weight, std::span<const int> groups) {
    const TensorView a = allocate_host_tensor(DType::kFloat32, {shape.m, shape.k});
    const TensorView b =
        allocate_host_tensor(DType::kFloat32, weight.codes.shape.with(-1, shape.k));
    dequantize(x, a, nullptr);
    dequantize(weight, b, nullptr);
    const auto get_row = [&](const TensorView& matrix, std::size_t row) {
      return get_elements<float>(matrix).subspan(row * shape.k, shape.k);
    };
    std::vector<float> sums;
    for (int row = 0; row < shape.m; ++row) {
      const std::span a_row = get_row(a, row);
      for (int column = 0; column < shape.n; ++column) {
        const std::span b_row = get_row(b, std::max(groups[row], 0) * shape.n + column);
        sums.push_back(groups[row] < 0 ? 0
                                       : std::transform_reduce(a_row.begin(), a_row.end(),
                                                               b_row.begin(), 0.0F));
      }
    }
    return sums;
  }

  /// Calls `run(out)`, and throws unless `out` matches `expected`. The tolerance is one bf16 ULP,
  /// plus an absolute term for tensor cores that truncate their addends.
  template <class Run>
  void check_gemm_output(const char* name, const gemm::Shape& shape, DType dtype,
                         const std::vector<float>& expected, Run run) {
    const TensorView actual = allocate_host_tensor(dtype, {shape.m, shape.n});
    const TensorView out = side_stream_.upload(actual);
    run(out);
    side_stream_.download(out, actual);
    with_16_bit_type(dtype, [&]<class Element>(Element) {
      for (std::size_t index = 0; index < expected.size(); ++index) {
        const float value = formats::widen(get_elements<Element>(actual)[index]);
        if (std::abs(value - expected[index]) <= 0x1p-7F * std::abs(expected[index]) + 0x1p-6F)
          continue;
        throw MismatchError(str_cat(name, " to ", dtype, " gives ", value, " for ", expected[index],
                                    " in row ", index / shape.n, ", column ", index % shape.n));
      }
    });
  }

  std::deque<std::vector<std::uint8_t>> host_buffers_;
  SideStream side_stream_;  ///< Declared after `host_buffers_`, which its copies access
  std::minstd_rand random_;
};

}  // namespace
}  // namespace self_check

std::string find_native_mismatch(Device device) {
  const auto is_available = [&](const char* family) {
    return find_obstacle(family, device.ordinal).empty();
  };
  self_check::Problems problems(device);
  try {
    if (is_available("producers")) problems.check_encoder();
    if (is_available("grouped_gemm")) problems.check_fp8();
    if (is_available("producers") && is_available("packed_gemm")) problems.check_nvfp4();
  } catch (const self_check::MismatchError& mismatch) {
    return mismatch.what();
  }
  return {};
}

}  // namespace bitlane
