"""Tests of offsets that exceed 32 bits, for operators whose test files have no such case."""

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight, variants
from support import FP8, assert_row_values, assert_same_bits, make_int32_tensor, run_indexed_gemm

pytestmark = pytest.mark.gpu
ROWS = 524416


def make_zeros_with_last_ones(*shape, dtype=torch.bfloat16):
    tensor = torch.zeros(shape, dtype=dtype, device="cuda")
    tensor[-1].fill_(1)
    return tensor


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8_block"])
def test_quantize_and_dequantize(format):
    x = make_zeros_with_last_ones(ROWS, 4096)
    x = bitlane.quantize(x, format).dequantize(out=x)
    assert_row_values(x[-2:], [0, 1])


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_weights(format):
    w = make_zeros_with_last_ones(148, 2048, 7168)
    weight = bitlane.quantize_weight(w, format)
    assert_same_bits(weight.dequantize(out=w)[-2:], make_zeros_with_last_ones(2, 2048, 7168))


@pytest.mark.parametrize("kernel_set", variants.KERNEL_SETS)
def test_last_expert(kernel_set):
    weight = QuantizedWeight(
        make_zeros_with_last_ones(148, 2048, 7168, dtype=FP8),
        torch.ones(148, 16, 56, device="cuda"),
        "fp8_block",
    )
    codes, scales = (
        torch.ones(148, 32, 7168, device="cuda").to(FP8),
        torch.ones(148, 32, 56, device="cuda"),
    )
    out = torch.empty(148, 32, 2048, dtype=torch.bfloat16, device="cuda")
    x = QuantizedTensor(codes.flatten(0, 1), scales.flatten(0, 1), "fp8_block")
    with variants.kernels(kernel_set):
        counts = make_int32_tensor([32] * 148, "cuda")
        bitlane.gemm.m_grouped_fp8_gemm_nt_masked(
            (codes, scales), (weight.codes, weight.scales), out, counts, 32
        )
        assert_row_values(out[-2:, 0], [0, 7168])
        assert_row_values(
            bitlane.grouped_linear(x, weight, counts.cumsum(0).int())[-33:-31], [0, 7168]
        )
        assert_row_values(
            run_indexed_gemm(x, weight, make_int32_tensor([147] * 148 * 32, "cuda"))[-1:], [7168]
        )


def test_conv2d_output():
    x = make_zeros_with_last_ones(ROWS // 64, 8, 8, 8)
    result = bitlane.conv2d(x, torch.ones(4096, 1, 1, 8).to(x))
    assert_row_values(result[-2:, -1, -1], [0, 8])
