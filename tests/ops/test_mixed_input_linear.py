"""Tests of the mixed-input GEMM: 4-bit weights with 16-bit (W4A16) or 4-bit (W4A4) activations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import producer_reference, reference
from bitlane.testing.producer_reference import compute_exact_gemm
from support import GuardedOutput, assert_row_values, assert_same_bits, make_indices, make_offsets

DTYPES = [torch.bfloat16, torch.float16]
FORMATS = ["nvfp4", "e0m3"]
ONES = 0x22  # Two E2M1 codes


def make_random_weight(shape, device, format="nvfp4", gated=False, **options):
    """Returns a weight in which each matrix has a different magnitude and global scale."""
    *groups, n, k = shape
    part_count = 2 if gated else 1
    w = torch.randn(*groups, part_count, n // part_count, k, device=device) / k**0.5
    w *= torch.rand(*groups, part_count, 1, 1, device=device) + 0.5
    return bitlane.quantize_weight(w.view(shape), format, gated, **options)


def make_constant_fp4(shape, code_byte, scale_byte, device):
    *rows, k = shape
    return (
        torch.full((*rows, k // 2), code_byte, dtype=torch.uint8, device=device),
        torch.full((*rows, k // 16), scale_byte, dtype=torch.uint8, device=device),
    )


def check_result(
    result, x, weight, indices=None, bias=0, error_factor=reference.FP16_ACCUMULATION_ERROR
):
    if indices is None:
        indices = make_indices([len(result)], result.device)
    expected, magnitude = compute_exact_gemm(x, weight, indices)
    reference.check_gemm(result, expected + bias, magnitude, error_factor)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_ragged_sizes(mixed_input_device, format, dtype):
    for m, n, k in [(1, 8, 16), (3, 200, 592), (130, 584, 208), (40, 88, 4624), (300, 264, 464)]:
        x = torch.randn(m, k + 8, device=mixed_input_device).to(dtype)[:, 8:]
        weight = make_random_weight((n, k), mixed_input_device, format)
        guarded = GuardedOutput(m, n, mixed_input_device, dtype)
        bitlane.linear(x, weight, out=guarded.out)
        check_result(guarded.out, x, weight)
        guarded.assert_margin_intact()


@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 9, 17, 64, 129, 300]), min_size=1, max_size=40),
    padding_rows=st.sampled_from([0, 1, 140]),
    n=st.integers(1, 40),
    k=st.sampled_from([1, 3, 8, 13, 71]),
    layout=st.sampled_from([None, "swizzled", "linear"]),
    format=st.sampled_from(FORMATS),
    dtype=st.sampled_from(DTYPES),
)
def test_random_groups(mixed_input_device, counts, padding_rows, n, k, layout, format, dtype):
    rows = sum(counts) + padding_rows
    x = torch.randn(rows, 16 * k, device=mixed_input_device).to(dtype)
    if layout:
        x = bitlane.quantize(x, format, layout=layout)
    weight = make_random_weight((len(counts), 8 * n, 16 * k), mixed_input_device, format)
    guarded = GuardedOutput(rows, 8 * n, mixed_input_device, dtype)
    bitlane.grouped_linear(x, weight, make_offsets(counts, mixed_input_device), out=guarded.out)
    indices = make_indices(counts, mixed_input_device, padding_rows)
    check_result(guarded.out, x, weight, indices)
    guarded.assert_margin_intact()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_all_code_scale_pairs_decode_exactly(mixed_input_device, format, dtype):
    """Row s has scale s, and each code occurs at each position of a repacked weight tile."""
    k_indices = torch.arange(1024, device=mixed_input_device)
    nibbles = ((k_indices + k_indices // 64) % 16).byte().repeat(128, 1)
    codes = nibbles[:, ::2] + 16 * nibbles[:, 1::2]
    scales = torch.arange(128, device=mixed_input_device).byte()[:, None].repeat(1, 64)
    expected = producer_reference.decode(QuantizedTensor(codes, scales, format))
    assert expected[127].isnan().all()
    one_hot = torch.eye(1024, dtype=dtype, device=mixed_input_device)
    result = bitlane.linear(one_hot, QuantizedWeight(codes, scales, format))
    reference.require_within(result, expected.T, 0, "the weights")

    identity = bitlane.quantize_weight(
        one_hot * (6 if format == "nvfp4" else 7), format, global_scale=1
    )
    result = bitlane.linear(QuantizedTensor(codes, scales, format), identity, out_dtype=dtype)
    max_value = producer_reference.FP4_CODE_VALUES[format][-1]
    reference.require_within(
        result, (expected * max_value).to(dtype).double(), 0, "the activations"
    )


@pytest.mark.parametrize("part_n", [8, 200])
def test_separate_gate_up_global_scales_and_bias(mixed_input_device, part_n):
    counts = [20, 0, 140]
    x = torch.randn(160, 1040, device=mixed_input_device).bfloat16()
    weight = make_random_weight((3, 2 * part_n, 1040), mixed_input_device, gated=True)
    bias = torch.randn(3, 2 * part_n, device=mixed_input_device).bfloat16()
    result = bitlane.grouped_linear(x, weight, make_offsets(counts, mixed_input_device), bias)
    indices = make_indices(counts, mixed_input_device)
    check_result(result, x, weight, indices, bias[indices])


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotated_weights(mixed_input_device, dtype):
    """Accuracy is independent of activation magnitude. Rotation adds one rounding to fp16."""
    weight = make_random_weight((136, 528), mixed_input_device, "e0m3", rotate=True)
    exponents = (
        torch.linspace(-60, 60, 70) if dtype is torch.bfloat16 else torch.linspace(0, 12, 70)
    )
    magnitudes = exponents.round().exp2().to(mixed_input_device)[:, None]
    x = (torch.randn(70, 528, device=mixed_input_device) * magnitudes).to(dtype)
    result = bitlane.linear(x, weight)
    assert result.dtype == dtype
    check_result(result / magnitudes.to(dtype), x / magnitudes, weight, error_factor=2.0**-11)

    quantized = bitlane.quantize(
        torch.randn(70, 528, device=mixed_input_device), "e0m3", rotate=True
    )
    check_result(bitlane.linear(quantized, weight, out_dtype=dtype), quantized, weight)


def test_out_dtype_differs_from_input_dtype(device):
    x = torch.randn(2, 5, 64, device=device).half()
    weight = make_random_weight((24, 64), device)
    result = bitlane.linear(x, weight, out_dtype=torch.bfloat16)
    assert (result.shape, result.dtype) == ((2, 5, 24), torch.bfloat16)
    check_result(result.view(10, 24), x, weight)


def test_scale_padding_is_not_read(mixed_input_device):
    x = bitlane.quantize(
        torch.full((1, 464), 6.0, device=mixed_input_device), "nvfp4", global_scale=1
    )
    x.scales[x.scales == 0] = 0x7F
    weight = QuantizedWeight(*make_constant_fp4((8, 464), ONES, 0x38, mixed_input_device), "nvfp4")
    assert_row_values(bitlane.linear(x, weight), [2784])


def test_global_scale_is_applied_before_downcast(mixed_input_device):
    scale = torch.tensor(2.0**-10, device=mixed_input_device)
    weight = QuantizedWeight(
        *make_constant_fp4((8, 128), 0x77, 0x7E, mixed_input_device), "nvfp4", global_scale=scale
    )
    assert_row_values(
        bitlane.linear(torch.ones(1, 128, device=mixed_input_device).half(), weight), [336]
    )


def test_accumulation_preserves_small_terms(mixed_input_device):
    x = torch.ones(1, 16384, device=mixed_input_device).bfloat16()
    x[0, 0], x[0, 1:128] = 65536, 0
    weight = QuantizedWeight(
        *make_constant_fp4((8, 16384), ONES, 0x38, mixed_input_device), "nvfp4"
    )
    assert_row_values(bitlane.linear(x, weight), [81920])


@pytest.mark.parametrize("format", FORMATS)
def test_fp16_error_bound_with_smallest_scales(device, format):
    codes = torch.randint(256, (128, 256), dtype=torch.uint8, device=device)
    weight = QuantizedWeight(codes, codes[:, :32] % 3, format)
    x = torch.randn(40, 512, device=device).half() * 16
    check_result(bitlane.linear(x, weight), x, weight, error_factor=512 * 2.0**-22 + 2.0**-10)


def test_zero_operands_produce_exact_zeros(device):
    zeros = torch.zeros(8, 64, device=device)
    result = bitlane.linear(
        bitlane.quantize(zeros, "nvfp4"), bitlane.quantize_weight(zeros, "nvfp4")
    )
    assert_row_values(result, [0] * 8)


def test_nan_affects_only_its_row(mixed_input_device):
    """Covers a NaN scale with zero codes, and NaN scales in rows that belong to no group."""
    x = QuantizedTensor(*make_constant_fp4((40, 128), ONES, 0x38, mixed_input_device), "nvfp4")
    x.codes[5], x.scales[5, 3], x.scales[34:] = 0, 0x7F, 0x7F
    scales = torch.tensor([1.0, 2.0], device=mixed_input_device)
    ones = make_constant_fp4((2, 128, 128), ONES, 0x38, mixed_input_device)
    weight = QuantizedWeight(*ones, "nvfp4", global_scale=scales)
    expected = [128] + [256] * 4 + [math.nan] + [256] * 28 + [0] * 6
    for activations in (x, x.dequantize(torch.bfloat16)):
        assert_row_values(
            bitlane.grouped_linear(activations, weight, make_offsets([1, 33], mixed_input_device)),
            expected,
        )


def test_empty_input(device):
    weight = make_random_weight((32, 128), device, gated=True)
    x = torch.empty(0, 128, dtype=torch.float16, device=device)
    assert bitlane.linear(x, weight).shape == (0, 32)
    fused = bitlane.linear(bitlane.quantize(x, "nvfp4"), weight, activation="silu", to="fp8_block")
    assert fused.shape == (0, 16)


@pytest.mark.parametrize(("m", "n", "k"), [(2, 17400, 1168), (13, 1000, 8208), (900, 5000, 1040)])
def test_results_are_deterministic(mixed_input_device, m, n, k):
    x = bitlane.quantize(torch.randn(m, k, device=mixed_input_device), "nvfp4")
    weight = make_random_weight((n, k), mixed_input_device)
    first_result = bitlane.linear(x, weight)
    check_result(first_result, x, weight)
    for _ in range(20 if mixed_input_device == "cuda" else 1):
        assert torch.equal(bitlane.linear(x, weight), first_result)


@pytest.mark.gpu("packed_gemm")
@pytest.mark.parametrize("quantized", [False, True])
def test_workspace_size_is_bounded(quantized):
    """The 16-bit activations would need 576 MB, and groups cross workspace chunk boundaries."""
    counts, k = [30001, 0, 9000, 31000], 4112
    x = torch.randn(sum(counts) + 5, k, dtype=torch.bfloat16, device="cuda")
    if quantized:
        x = bitlane.quantize(x, "e0m3", rotate=True)
    weight = make_random_weight((4, 264, k), "cuda", "e0m3", rotate=True)
    offsets = make_offsets(counts, "cuda")
    out = torch.empty(x.shape[0], 264, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    bitlane.grouped_linear(x, weight, offsets, out=out)
    assert torch.cuda.max_memory_allocated() - allocated_before <= 256e6
    assert torch.cuda.memory_allocated() == allocated_before
    indices = make_indices(counts, "cuda", padding_rows=5)
    check_result(
        out,
        x,
        weight,
        indices,
        error_factor=reference.FP16_ACCUMULATION_ERROR if quantized else 2.0**-11,
    )


@pytest.mark.gpu("packed_gemm")
def test_offsets_exceed_32_bits():
    codes, scales = make_constant_fp4((530, 2048, 7168), 0, 0x38, "cuda")
    codes[-1] = ONES
    weight = QuantizedWeight(codes, scales, "nvfp4")
    assert weight.nbytes > 2**32
    x = torch.ones(1, 7168, dtype=torch.bfloat16, device="cuda")
    assert_row_values(
        bitlane.grouped_linear(x, weight, make_offsets([0] * 529 + [1], "cuda")), [7168]
    )

    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = 1
    result = bitlane.linear(
        x, QuantizedWeight(*make_constant_fp4((4096, 4096), ONES, 0x38, "cuda"), "nvfp4")
    )
    assert_same_bits(result[-2:], x[-2:] * 4096)
