#include "bitlane/core/integers.h"
#include "bitlane/gemm.h"
#include "tests/harness/gemm_reference.h"
#include "tests/harness/random.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

using formats::E4M3;
constexpr std::int64_t kBlock = 128;

struct BlockwiseGemmSize : GemmSize {
  bool uses_offsets;

  [[nodiscard]] std::int64_t n_blocks() const { return ceil_div(n, kBlock); }
  [[nodiscard]] std::int64_t k_blocks() const { return ceil_div(k, kBlock); }
};

std::vector<std::int32_t> make_group_table(const BlockwiseGemmSize& size) {
  if (size.uses_offsets) return size.make_offsets();
  std::vector<std::int32_t> values;
  for (std::int64_t row = 0; row < size.rows(); ++row) values.push_back(row / size.rows_per_group);
  return values;
}

class BlockwiseGemmWorkload : public Workload {
 public:
  explicit BlockwiseGemmWorkload(const BlockwiseGemmSize& size)
      : size_(size),
        a_(DType::kFloat8E4M3, {size.rows(), size.k},
           make_random_values<E4M3>(size.rows() * size.k, 0, 128)),
        b_(DType::kFloat8E4M3, {size.groups, size.n, size.k},
           make_random_values<E4M3>(size.groups * size.n * size.k, 0, 128)),
        a_scale_(DType::kFloat32, {size.rows(), size.k_blocks()},
                 make_random_values<float>(size.rows() * size.k_blocks(), 0.01F, 0.002F)),
        b_scale_(
            DType::kFloat32, {size.groups, size.n_blocks(), size.k_blocks()},
            make_random_values<float>(size.groups * size.n_blocks() * size.k_blocks(), 1, 0.2F)),
        group_table_(DType::kInt32, {size.uses_offsets ? size.groups : size.rows()},
                     make_group_table(size)),
        out_(DType::kBFloat16, {size.rows(), size.n}) {}

  void run(Stream stream) const override {
    const WorkspaceAllocator workspace_allocator = [this](std::size_t bytes) {
      return workspace_storage_.get_workspace_pointer(bytes);
    };
    if (size_.uses_offsets) {
      linear({.x = {a_.view(), Format::kFp8Block, a_scale_.view()},
              .weight = {b_.view(), b_scale_.view()},
              .out = {{out_.view()}},
              .offsets = group_table_.view(),
              .scratch = workspace_allocator},
             stream);
    } else {
      indexed_gemm({.a = a_.view(),
                    .b = b_.view(),
                    .a_scale = a_scale_.view(),
                    .b_scale = b_scale_.view(),
                    .m_indices = group_table_.view(),
                    .out = out_.view(),
                    .scratch = workspace_allocator},
                   stream);
    }
  }

  [[nodiscard]] double compute_error_ratio() const override {
    const auto a = a_.download<E4M3>();
    const auto b = b_.download<E4M3>();
    const auto a_scale = a_scale_.download<float>();
    const auto b_scale = b_scale_.download<float>();
    return compute_gemm_error_ratio(
        size_, out_, 0x1p-10, [&](auto row, auto group, auto column, auto k) {
          const std::int64_t block_row = group * size_.n_blocks() + column / kBlock;
          return double{widen(a[row * size_.k + k])} *
                 widen(b[(group * size_.n + column) * size_.k + k]) *
                 a_scale[row * size_.k_blocks() + k / kBlock] *
                 b_scale[block_row * size_.k_blocks() + k / kBlock];
        });
  }

  [[nodiscard]] std::vector<const GpuTensor*> get_inputs() const override {
    return {&a_, &b_, &a_scale_, &b_scale_, &group_table_};
  }
  [[nodiscard]] std::vector<const GpuTensor*> get_outputs() const override { return {&out_}; }
  [[nodiscard]] double count_flops() const override { return size_.count_flops(); }

 private:
  BlockwiseGemmSize size_;
  GpuTensor a_;
  GpuTensor b_;
  GpuTensor a_scale_;
  GpuTensor b_scale_;
  GpuTensor group_table_;
  GpuTensor out_;
  GpuTensor workspace_storage_{DType::kUInt8, {1 << 20}};
};

WorkloadCase make_gemm_case(const GemmSize& size, bool uses_offsets = false) {
  return {size.name(), [=] {
            return std::make_unique<BlockwiseGemmWorkload>(BlockwiseGemmSize{size, uses_offsets});
          }};
}

}  // namespace

Suite make_family_suite() {
  return {
      .family = "grouped_gemm",
      .test_cases = {make_gemm_case({2, 100, 384, 256}), make_gemm_case({3, 20, 144, 1040}, true),
                     make_gemm_case({3, 50, 128, 2048}, true), make_gemm_case({1, 3, 128, 2048})},
      .benchmark_cases = {
          make_gemm_case({4, 2048, 6144, 4096}), make_gemm_case({16, 512, 4096, 1536}),
          make_gemm_case({128, 128, 1536, 2048}), make_gemm_case({1, 16, 4096, 7168})}};
}

}  // namespace bitlane::harness
