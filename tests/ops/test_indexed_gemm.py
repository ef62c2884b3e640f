import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlane import QuantizedTensor, QuantizedWeight, variants
from support import (
    FP8,
    GuardedOutput,
    assert_row_values,
    assert_same_bits,
    check_gemm,
    indexed_gemm,
    make_constant_operands,
    make_fp8_operands,
    make_indices,
    make_int32_tensor,
    run_indexed_gemm,
)


@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        ([1], 128, 128),
        ([16], 384, 4224),
        ([128, 256, 0, 77], 640, 896),
        ([384] * 3 + [128] * 2, 1280, 256),
        ([3, 0, 200, 61, 1, 130], 256, 384),
    ],
)
def test_matches_reference(gemm_device, counts, n, k):
    x, weight = make_fp8_operands(len(counts), sum(counts), n, k, gemm_device)
    indices = make_indices(counts, gemm_device)
    guarded = GuardedOutput(sum(counts), n, gemm_device)
    assert run_indexed_gemm(x, weight, indices, out=guarded.out) is guarded.out
    check_gemm(guarded.out, x, weight, indices)
    guarded.assert_margin_intact()


def test_irregular_groups_over_many_waves_are_deterministic(gemm_device):
    """A CTA pair must stay synchronized over every mix of shared, idle and filled tiles."""
    lengths = torch.tensor([5, 128, 128, 256, 384, 640, 123])[torch.randint(7, (60,))]
    indices = torch.randint(-2, 7, (60,)).repeat_interleave(lengths).int().to(gemm_device)
    x, weight = make_fp8_operands(6, len(indices), 1664, 640, gemm_device)
    first_result = run_indexed_gemm(x, weight, indices)
    check_gemm(first_result, x, weight, indices)
    assert_same_bits(run_indexed_gemm(x, weight, indices), first_result)


@given(
    runs=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 3, -1, -2, 4, 2**31 - 1, -(2**31)]),
            st.sampled_from([1, 7, 64, 128, 150]),
        ),
        min_size=1,
        max_size=6,
    ),
    shuffle=st.booleans(),
)
def test_arbitrary_indices(gemm_device, runs, shuffle):
    indices = make_int32_tensor(
        [index for index, length in runs for _ in range(length)], gemm_device
    )
    if shuffle:
        indices = indices[torch.randperm(len(indices))]
    x, weight = make_fp8_operands(4, len(indices), 384, 256, gemm_device)
    guarded = GuardedOutput(len(indices), 384, gemm_device)
    check_gemm(run_indexed_gemm(x, weight, indices, out=guarded.out), x, weight, indices)
    guarded.assert_margin_intact()


@pytest.mark.parametrize(
    "indices",
    [[0] * 128 + [-1] * 128 + [1] * 128, [-1] * 200, [0] * 128 + [1] * 130 + [2] * 65],
    ids=["padding", "only padding", "tightly packed"],
)
def test_rows_use_indexed_expert(gemm_device, indices):
    x, weight = make_constant_operands(3, len(indices), gemm_device)
    result = run_indexed_gemm(x, weight, make_int32_tensor(indices, gemm_device))
    assert_row_values(result, [128 * (index + 1) for index in indices])


def test_nan_in_padding_rows_does_not_propagate(gemm_device):
    indices = make_int32_tensor([0] + [-1] * 127 + [1] * 33 + [-1] * 95, gemm_device)
    x, weight = make_constant_operands(2, 256, gemm_device)
    x.codes.view(torch.uint8)[indices < 0] = 0x7F
    x.scales[indices < 0] = math.nan
    assert_row_values(run_indexed_gemm(x, weight, indices), (128 * (indices + 1)).tolist())


def test_nan_scale_with_zero_codes_affects_only_its_row(gemm_device):
    x, weight = make_constant_operands(1, 20, gemm_device)
    x.codes.view(torch.uint8)[9] = 0
    x.scales[9] = math.nan
    result = run_indexed_gemm(x, weight, make_int32_tensor([0] * 20, gemm_device))
    assert_row_values(result, [128] * 9 + [math.nan] + [128] * 10)


def compute_self_dot_product(row, device):
    a = torch.tensor([row], device=device).to(FP8)
    scales = torch.ones(1, len(row) // 128, device=device)
    b = a.float().expand(1, 128, -1).contiguous().to(FP8)
    return indexed_gemm(a, b, scales, scales[None], make_int32_tensor([0], device))


def test_accumulator_is_promoted_to_fp32(gemm_device):
    assert_row_values(
        compute_self_dot_product([256.0] + [0.0] * 127 + [1.0] * 16256, gemm_device), [81920]
    )


def test_error_bound_with_outlier_in_k_block(gemm_device):
    expected = 128.0**2 + 127 * 1.375**2
    result = compute_self_dot_product([128.0] + [1.375] * 127, gemm_device)
    assert ((result.double() - expected).abs() <= expected * (2.0**-8 + 2.0**-6)).all()


def test_strided_scales(gemm_device):
    x, weight = make_fp8_operands(2, 200, 256, 640, gemm_device)
    indices = make_indices([128, 72], gemm_device)
    # CUTLASS variants require contiguous scales, and bitwise equality requires the same kernel.
    with variants.kernels("portable" if variants.init(gemm_device) else "auto"):
        expected = run_indexed_gemm(x, weight, indices)
    column_major = QuantizedTensor(x.codes, x.scales.T.contiguous().T, "fp8_block")
    scales = weight.scales.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    weight = QuantizedWeight(weight.codes, scales, "fp8_block")
    assert_same_bits(run_indexed_gemm(column_major, weight, indices), expected)


@pytest.mark.gpu
def test_expert_offsets_exceed_32_bits():
    b = torch.zeros(148, 2048, 7168, dtype=FP8, device="cuda")
    b[-1].view(torch.uint8).fill_(0x38)
    a, b_scale = b[-1, :1], torch.ones(148, 16, 56, device="cuda")
    assert_row_values(
        indexed_gemm(a, b, b_scale[0, :1], b_scale, make_int32_tensor([147], "cuda")), [7168]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("last_index", [1, -1])
def test_row_offsets_exceed_32_bits(last_index):
    rows = 2**24 + 130
    x, weight = make_constant_operands(2, rows, "cuda")
    indices = torch.zeros(rows, dtype=torch.int32, device="cuda")
    indices[-3:] = last_index
    result = run_indexed_gemm(x, weight, indices)
    assert (result[:-3] == 128).all()
    assert_row_values(result[-3:], [128 * (last_index + 1)] * 3)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0] * 128 + [-1] * 2, r"in \[0, 2\), got -1 at row 128"),
        ([0] * 129 + [2], r"in \[0, 2\), got 2 at row 129"),
        ([1] * 128 + [0] * 2, "sorted, got 0 after 1 at row 128"),
        ([0] * 100 + [1] * 30, "multiples of 128 rows, but changes at row 100"),
    ],
)
def test_validation_reports_invalid_row(device, indices, message):
    x, weight = make_constant_operands(2, 130, device)
    out = torch.zeros(130, 128, dtype=torch.bfloat16, device=device)
    with pytest.raises(RuntimeError, match=message):
        run_indexed_gemm(
            x, weight, make_int32_tensor(indices, device), out=out, validate_indices=True
        )
    assert not out.any()
    run_indexed_gemm(
        x,
        weight,
        make_int32_tensor(indices, device),
        out=out,
        validate_indices=True,
        skip_check=True,
    )
    assert out.any()


def test_validation_allows_unaligned_last_expert(device):
    x, weight = make_constant_operands(3, 133, device)
    result = run_indexed_gemm(x, weight, make_indices([128, 0, 5], device), validate_indices=True)
    assert_row_values(result, [128] * 128 + [384] * 5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_validation_is_rejected_during_graph_capture():
    x, weight = make_constant_operands(1, 4, "cuda")
    indices = make_int32_tensor([0] * 4, "cuda")
    expected_error = pytest.raises(RuntimeError, match=r"validate_indices .* graph capture")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), expected_error:
        run_indexed_gemm(x, weight, indices, validate_indices=True)


def test_out_dtype_is_ignored_when_out_is_given(device):
    x, weight = make_constant_operands(1, 2, device)
    out = torch.empty(2, 128, dtype=torch.bfloat16, device=device)
    run_indexed_gemm(x, weight, make_int32_tensor([0, 0], device), out=out, out_dtype=torch.float32)
    assert_row_values(out, [128, 128])


def test_nan_code_affects_only_its_row_or_column(gemm_device):
    x, weight = make_fp8_operands(1, 70, 384, 512, gemm_device)
    for codes, row, k_index in ((x.codes, 9, 3), (x.codes, 66, 511), (weight.codes[0], 300, 130)):
        codes.view(torch.uint8)[row, k_index] = 0x7F + 0x80 * (k_index % 2)
    indices = make_indices([70], gemm_device)
    check_gemm(run_indexed_gemm(x, weight, indices), x, weight, indices)
