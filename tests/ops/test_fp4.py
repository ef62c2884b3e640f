"""Tests of the 4-bit formats and static FP8, through `quantize` and `dequantize`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedTensor
from bitlane.testing import producer_reference
from support import FP8, GuardedOutput, assert_same_bits

FORMATS = ["nvfp4", "e0m3"]
MAX_VALUES = {"nvfp4": 6, "e0m3": 7, "fp8": 1}


def make_all_scales(device):
    return torch.arange(1, 127, device=device).byte().view(FP8).float()


def assert_matches_reference_encoder(x, format):
    result = bitlane.quantize(x, format, global_scale=1, layout="linear")
    assert_same_bits([result.codes, result.scales], producer_reference.encode_fp4(x, format))


@given(
    rows=st.sampled_from([1, 31, 33, 128, 130]),
    blocks=st.integers(1, 21),
    exponent=st.integers(-12, 12),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    format=st.sampled_from(FORMATS),
)
def test_swizzled_bytes(producer_device, rows, blocks, exponent, dtype, format):
    x = (torch.randn(rows, 16 * blocks + 8, device=producer_device) * 2.0**exponent).to(dtype)[
        :, 8:
    ]
    codes, scales = producer_reference.encode_fp4(x, format)
    scales = producer_reference.swizzle(scales)
    guarded = GuardedOutput(rows, 8 * blocks, producer_device, torch.uint8)
    scale_buffer = torch.full((len(scales) + 16,), 0x7F, dtype=torch.uint8, device=producer_device)
    bitlane.quantize(
        x, format, global_scale=1, out=QuantizedTensor(guarded.out, scale_buffer, format)
    )
    assert_same_bits([guarded.out, scale_buffer[:-16]], [codes, scales])
    assert (scale_buffer[-16:] == 0x7F).all()
    guarded.assert_margin_intact()


@pytest.mark.parametrize("format", FORMATS)
def test_all_codes_and_ties_for_all_scales(device, format):
    """Also covers the adjacent fp16 values of each code and tie, and both signs."""
    code_values = torch.tensor(producer_reference.FP4_CODE_VALUES[format], device=device).float()
    points = torch.cat(
        [code_values[:-1], (code_values[1:] + code_values[:-1]) / 2, code_values[:1]]
    )
    bits = (make_all_scales(device)[:, None] * points).half().view(torch.int16)
    values = torch.cat(
        [(bits + ulp_offset).clamp_min(0).view(torch.half) for ulp_offset in (-1, 0, 1)]
    )
    x = torch.cat(
        [values, (code_values[-1] * make_all_scales(device)).half().repeat(3)[:, None]], 1
    )
    assert_matches_reference_encoder(torch.cat([x, -x]), format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_amax_values(device, format, dtype):
    amax = torch.arange(2**15, device=device).short().view(dtype)
    x = amax[amax.isfinite()][:, None] * torch.linspace(-1, 1, 16, device=device).to(dtype)
    assert_matches_reference_encoder(x, format)


def test_round_to_nearest_even_and_signed_zero(device):
    x = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1, *[0] * 7]
    result = bitlane.quantize(torch.tensor(x, device=device).half(), "nvfp4", global_scale=1)
    assert result.dequantize()[:8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert result.codes[4] == 0x08


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_all_code_scale_pairs_decode_exactly(producer_device, format, dtype):
    with torch.device(producer_device):
        codes = torch.arange(256).byte().repeat(128, 1)
        scales = torch.arange(128).byte()[:, None].repeat(1, 32)
    quantized = QuantizedTensor(codes, producer_reference.swizzle(scales), format)
    result = quantized.dequantize(dtype).double()
    torch.testing.assert_close(
        result, producer_reference.decode(quantized), rtol=0, atol=0, equal_nan=True
    )
    assert result[127].isnan().all()


@pytest.mark.parametrize("format", MAX_VALUES)
def test_zero_tensor(device, format):
    result = bitlane.quantize(-torch.zeros(3, 32, device=device).half(), format)
    assert result.global_scale.item() == 1
    assert not result.dequantize().any()
    assert format == "fp8" or not (result.codes.any() or result.scales.any())


def test_large_values_saturate_without_dynamic_scale(device):
    x = torch.full((1, 16), 8192.0, device=device).half()
    clipped = bitlane.quantize(x, "nvfp4", global_scale=1)
    assert clipped.scales[0] == 0x7E
    assert (clipped.dequantize() == 2688).all()
    torch.testing.assert_close(bitlane.quantize(x, "nvfp4").dequantize(), x.float())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_non_finite_block_is_nan_and_excluded_from_dynamic_scale(
    producer_device, format, non_finite
):
    x = torch.ones(16, 48, device=producer_device).bfloat16()
    x[:, 16:32].fill_diagonal_(non_finite)
    result = bitlane.quantize(x, format, layout="linear")
    assert (result.scales == torch.tensor([0x7E, 0x7F, 0x7E], device=producer_device)).all()
    assert result.global_scale.item() == pytest.approx(1 / (448 * MAX_VALUES[format]))


@pytest.mark.parametrize("format", MAX_VALUES)
@pytest.mark.parametrize("magnitude", [1e-7, 1.0, 1e30])
def test_global_scales(producer_device, format, magnitude):
    x = (torch.randn(2, 150, 272, device=producer_device) * magnitude).bfloat16()
    dynamic = bitlane.quantize(x, format)
    scale = dynamic.global_scale.clone()
    assert scale.item() == pytest.approx(
        x.abs().max().item() / (448 * MAX_VALUES[format]), rel=1e-6
    )
    producer_reference.check(dynamic, x.double())
    assert (dynamic.dequantize().double() - x).norm() < 0.12 * x.double().norm()
    assert_same_bits(bitlane.quantize(x, format, global_scale=scale.item()), dynamic)
    calibrated = bitlane.quantize(x, format, global_scale=scale)
    assert_same_bits(
        bitlane.quantize(x, format, global_scale=dynamic.global_scale, out=dynamic), calibrated
    )
    scale.zero_()  # The result has its own copy.
    assert_same_bits(calibrated, dynamic)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_inverts_rotation(producer_device, format):
    x = torch.randn(9, 208, device=producer_device).half()
    result = bitlane.quantize(x, format, rotate=True)
    producer_reference.check(result, x.double())
    torch.testing.assert_close(result.dequantize(), producer_reference.decode(result).float())


@pytest.mark.parametrize("scale", [1.0, 0.3, 7.0, 0.0])
def test_static_fp8_for_all_bf16_values(device, scale):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(-1, 256)
    scale = torch.tensor([scale], device=device)
    expected = (x.float() / scale.clamp_min(1e-12)).clamp(-448, 448).to(FP8)
    codes = bitlane.quantize(x, "fp8", global_scale=scale).codes
    torch.testing.assert_close(codes.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
