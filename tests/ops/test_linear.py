import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import reference
from support import (
    GuardedOutput,
    assert_row_values,
    assert_same_bits,
    check_gemm,
    make_constant_operands,
    make_fp8_operands,
    make_indices,
    make_int32_tensor,
    make_offsets,
)


def get_first_expert(weight):
    return QuantizedWeight(weight.codes[0], weight.scales[0], "fp8_block")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 16, 16), (3, 192, 576), (130, 576, 192), (40, 80, 9232), (300, 272, 464)]
)
def test_linear_with_partial_edge_blocks(gemm_device, m, n, k, dtype):
    x, weight = make_fp8_operands(1, m, n, k, gemm_device)
    guarded = GuardedOutput(m, n, gemm_device, dtype)
    bitlane.linear(x, get_first_expert(weight), out=guarded.out)
    check_gemm(guarded.out, x, weight, make_indices([m], gemm_device))
    guarded.assert_margin_intact()


@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 15, 17, 64, 129, 300]), min_size=1, max_size=70),
    padding_rows=st.sampled_from([0, 1, 140]),
    n=st.integers(1, 20),
    k=st.integers(1, 20),
)
def test_grouped_linear_with_random_groups(gemm_device, counts, padding_rows, n, k):
    rows = sum(counts) + padding_rows
    x, weight = make_fp8_operands(len(counts), rows, 16 * n, 16 * k, gemm_device)
    guarded = GuardedOutput(rows, 16 * n, gemm_device)
    bitlane.grouped_linear(x, weight, make_offsets(counts, gemm_device), out=guarded.out)
    indices = make_indices(counts, gemm_device, padding_rows)
    check_gemm(guarded.out, x, weight, indices)
    guarded.assert_margin_intact()


@pytest.mark.parametrize("groups", [31, 32, 33, 64])
def test_rows_after_last_group_are_zero(gemm_device, groups):
    x, weight = make_fp8_operands(groups, groups + 2, 64, 2048, gemm_device)
    result = bitlane.grouped_linear(x, weight, make_offsets([1] * groups, gemm_device))
    check_gemm(result, x, weight, make_int32_tensor([*range(groups), -1, -1], gemm_device))


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ([0, 3, 3, 3, 4], [256, 256, 256, 640]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0]),
        ([-5, 2, 1, 2**31 - 1, 3], [256, 256, 512, 512]),
    ],
    ids=["empty experts", "all empty", "clamped"],
)
def test_offsets(gemm_device, offsets, expected):
    x, weight = make_constant_operands(5, 4, gemm_device)
    assert_row_values(
        bitlane.grouped_linear(x, weight, make_int32_tensor(offsets, gemm_device)), expected
    )


def test_nan_in_padding_rows_does_not_propagate(gemm_device):
    x, weight = make_constant_operands(2, 40, gemm_device)
    x.codes.view(torch.uint8)[34:] = 0x7F
    x.scales[34:] = math.nan
    result = bitlane.grouped_linear(x, weight, make_offsets([1, 33], gemm_device))
    assert_row_values(result, [128] + [256] * 33 + [0] * 6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("part_n", [16, 192, 256])
def test_gated_weights_and_bias(gemm_device, part_n, dtype):
    counts, k = [20, 0, 140], 1040
    x, _ = make_fp8_operands(1, sum(counts) + 3, 16, k, gemm_device)
    w = torch.randn(3, 2 * part_n, k, device=gemm_device) / k**0.5
    w[:, part_n:] *= 3
    bias = torch.randn(3, 2 * part_n, device=gemm_device).to(dtype)
    weight = bitlane.quantize_weight(w, "fp8_block", gated=True)
    result = bitlane.grouped_linear(x, weight, make_offsets(counts, gemm_device), bias)

    indices = make_indices(counts, gemm_device, padding_rows=3)
    halves = [
        reference.compute_grouped_gemm(
            x.codes, x.scales, *reference.encode_fp8_block(part, 128), indices
        )
        for part in w.chunk(2, 1)
    ]
    expected, magnitude = (torch.cat(parts, 1) for parts in zip(*halves, strict=True))
    expected[:-3] += bias[indices[:-3].long()]
    assert result.dtype == dtype
    reference.check_gemm(result, expected, magnitude)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_activations_are_quantized_implicitly(device, dtype):
    x = torch.randn(2, 5, 272, device=device).to(dtype)
    weight = bitlane.quantize_weight(torch.randn(48, 272, device=device), "fp8_block")
    bias = torch.randn(48, device=device).to(dtype)
    result = bitlane.linear(x, weight, bias)
    assert (result.shape, result.dtype) == ((2, 5, 48), dtype)
    quantized = bitlane.quantize(x.view(10, 272), "fp8_block")
    assert_same_bits(result.view(10, 48), bitlane.linear(quantized, weight, bias))
    assert_same_bits(bitlane.linear(x[0, 0], weight, bias), result[0, 0])


def test_static_fp8_activations(gemm_device):
    x, weight = make_fp8_operands(1, 150, 80, 400, gemm_device)
    x.scales.fill_(0.013)
    static = QuantizedTensor(x.codes, None, "fp8", x.scales[0, :1].clone())
    check_gemm(
        bitlane.linear(static, get_first_expert(weight)),
        x,
        weight,
        make_indices([150], gemm_device),
    )


def test_zero_blocks_produce_exact_zeros(device):
    x = torch.zeros(3, 256, dtype=torch.bfloat16, device=device)
    weight = bitlane.quantize_weight(torch.zeros(32, 256, device=device), "fp8_block")
    assert_row_values(bitlane.linear(x, weight), [0, 0, 0])


def test_strided_operands(gemm_device):
    x, weight = make_fp8_operands(1, 257, 256, 256, gemm_device)
    x = QuantizedTensor(x.codes[1:, :128], x.scales[1:, :1], "fp8_block")
    weight = QuantizedWeight(weight.codes[:, 128:, 128:], weight.scales[:, 1:, 1:], "fp8_block")
    result = bitlane.linear(x, get_first_expert(weight))
    check_gemm(result, x, weight, make_indices([256], gemm_device))
