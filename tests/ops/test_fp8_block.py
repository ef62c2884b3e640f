"""Tests of the block-FP8 format, through `quantize`, `quantize_weight` and `dequantize`."""

import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import reference
from support import FP8, GuardedOutput, assert_same_bits

HALF_DTYPES = [torch.bfloat16, torch.float16]
FLOAT_DTYPES = [*HALF_DTYPES, torch.float32]


@given(
    rows=st.integers(1, 70),
    chunks=st.integers(1, 50),
    exponent=st.integers(-12, 10),
    dtype=st.sampled_from(HALF_DTYPES),
)
def test_quantize_is_bit_exact(producer_device, rows, chunks, exponent, dtype):
    width = 16 * chunks
    x = (torch.randn(rows, width + 8, device=producer_device) * 2.0**exponent).to(dtype)[:, 8:]
    codes = GuardedOutput(rows, width, producer_device, FP8)
    scales = GuardedOutput(rows, -(-width // 128), producer_device, torch.float32)
    out = QuantizedTensor(codes.out, scales.out, "fp8_block")
    assert bitlane.quantize(x, "fp8_block", out=out) is out
    assert_same_bits(out, reference.encode_fp8_block(x))
    codes.assert_margin_intact()
    scales.assert_margin_intact()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("amax", [448.0, 3.0, 0.4375, 1000.0])
def test_rounding_matches_reference_for_all_16_bit_values(device, dtype, amax):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = values.where(values.abs() <= amax, 0).view(-1, 64)
    x = torch.cat([x, torch.full_like(x, amax)], 1)
    assert_same_bits(bitlane.quantize(x, "fp8_block"), reference.encode_fp8_block(x))


def test_scales_are_finite_for_extreme_values(device):
    largest = torch.finfo(torch.bfloat16).max
    x = torch.tensor([0.0, 2.0**-130, largest], device=device).bfloat16()[:, None].repeat(1, 128)
    quantized = bitlane.quantize(x, "fp8_block")
    assert quantized.scales[:2, 0].tolist() == [2.0**-126] * 2
    assert_same_bits(quantized.dequantize(torch.bfloat16), x)


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [128, 135, 255])
def test_non_finite_value_affects_only_its_block(producer_device, non_finite, column):
    x = torch.ones(32, 384, dtype=torch.bfloat16, device=producer_device)
    x[1, column] = non_finite
    expected = torch.zeros(32, 384, dtype=torch.bool, device=producer_device)
    expected[1, 128:256] = True
    assert torch.equal(bitlane.quantize(x, "fp8_block").dequantize().isnan(), expected)
    expected[:, 128:256] = True
    assert torch.equal(bitlane.quantize_weight(x, "fp8_block").dequantize().isnan(), expected)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dequantize_all_codes(producer_device, dtype):
    codes = torch.arange(256, device=producer_device).byte().view(FP8).expand(3, -1).contiguous()
    scales = (torch.rand(2, 3, device=producer_device) + 0.5).T
    expected = (codes.float() * reference.expand_scales(scales, codes.shape)).to(dtype)
    result = QuantizedTensor(codes, scales, "fp8_block").dequantize(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("shape", [(32, 16), (256, 384), (3, 576, 192), (2, 96, 272)])
@pytest.mark.parametrize("gated", [False, True])
def test_quantize_weight_is_bit_exact(device, shape, dtype, gated):
    w = torch.randn(shape, device=device).to(dtype)
    parts = [reference.encode_fp8_block(part, 128) for part in w.chunk(2 if gated else 1, -2)]
    weight = bitlane.quantize_weight(w, "fp8_block", gated)
    assert_same_bits(weight.scales, torch.cat([scales for _, scales in parts], -2))
    assert_same_bits(weight.codes.float(), torch.cat([codes.float() for codes, _ in parts], -2))
    values = torch.cat([reference.decode_fp8_block(*part, 128) for part in parts], -2)
    assert_same_bits(weight.dequantize(), values.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_checkpoint_scales_are_upcast_to_fp32(device, dtype):
    tensors = {
        "weight": torch.ones(128, 128).to(FP8),
        "weight_scale_inv": torch.full((1, 1), 0.25).to(dtype),
    }
    weight = QuantizedWeight.from_state_dict(tensors, "fp8_block").to(device)
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=device)
    assert weight.scales.dtype == torch.float32
    assert (bitlane.linear(x, weight) == 32).all()


def test_serialization_round_trip(device):
    weight = bitlane.quantize_weight(torch.randn(2, 96, 144, device=device), "fp8_block", True)
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for copy in (
        torch.load(file),
        pickle.loads(pickle.dumps(weight)),
        QuantizedWeight.from_state_dict(weight.state_dict(), "fp8_block", gated=True),
    ):
        assert (copy.format, copy.gated) == ("fp8_block", True)
        assert_same_bits(copy, weight)
