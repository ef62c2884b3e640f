"""Tests of `conv2d` and `conv3d`."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedTensor
from bitlane.testing import producer_reference, reference
from support import assert_same_bits, raises_error


def make_operands(shape, filters, kernel, device, dtype=torch.bfloat16):
    weight = torch.randn(filters, *kernel, shape[-1], device=device)
    weight /= weight[0].numel() ** 0.5
    return torch.randn(shape, device=device).to(dtype), weight.to(dtype)


def compute_reference(x, weight, **conv_options):
    """Returns PyTorch's fp64 CPU convolution of the operands, and of their absolute values."""
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    pair = [t.cpu().double().movedim(-1, 1) for t in (x, weight)]
    results = (convolve(*pair, **conv_options), convolve(*map(torch.abs, pair), **conv_options))
    return [result.movedim(1, -1).to(x.device) for result in results]


def check_result(result, expected, magnitude):
    reference.check_gemm(result, expected, magnitude, reference.FP16_ACCUMULATION_ERROR)


def run_and_check(x, weight, **conv_options):
    convolve = bitlane.conv2d if x.dim() == 4 else bitlane.conv3d
    check_result(convolve(x, weight, **conv_options), *compute_reference(x, weight, **conv_options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "kernel", "conv_options"),
    [
        ((2, 19, 23, 72), (3, 3), {"padding": 1}),
        ((1, 30, 17, 8), (5, 2), {"stride": (3, 1), "padding": (4, 0), "dilation": (1, 3)}),
        ((3, 9, 9, 136), (1, 1), {"stride": 2}),
        ((1, 33, 3, 16), (31, 1), {}),
        ((2, 5, 9, 8, 40), (3, 3, 3), {"padding": 1}),
        (
            (1, 9, 8, 13, 16),
            (2, 3, 4),
            {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (3, 2, 1)},
        ),
    ],
)
def test_padding_stride_and_dilation(conv_device, dtype, shape, kernel, conv_options):
    run_and_check(*make_operands(shape, 264, kernel, conv_device, dtype), **conv_options)


AXIS_STRATEGY = st.tuples(
    st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 3)
)


@given(
    axes=st.lists(AXIS_STRATEGY, min_size=2, max_size=3),
    counts=st.tuples(*[st.integers(1, 10)] * 2),
)
def test_random_shapes(device, axes, counts):
    assume(all(size + 2 * pad > (kernel - 1) * dilation for size, kernel, _, pad, dilation in axes))
    torch.manual_seed(0)
    sizes, kernel, stride, padding, dilation = zip(*axes, strict=True)
    inputs = make_operands((2, *sizes, 8 * counts[0]), 8 * counts[1], kernel, device)
    run_and_check(*inputs, stride=stride, padding=padding, dilation=dilation)


@pytest.mark.parametrize("shape", [(2, 11, 13, 32), (2, 3, 7, 9, 32)])
def test_bias_residual_and_silu(conv_device, shape):
    x, weight = make_operands(shape, 72, [3] * (len(shape) - 2), conv_device)
    accumulator, magnitude = compute_reference(x, weight, padding=1)
    bias, residual = torch.randn(72).to(x), torch.randn(accumulator.shape).to(x)
    convolve = bitlane.conv2d if x.dim() == 4 else bitlane.conv3d
    options = {"padding": 1, "residual": residual, "activation": "silu"}
    result = convolve(x, weight, bias, **options)
    check_result(result, F.silu(accumulator + bias + residual), magnitude)
    assert_same_bits(convolve(x, weight, bias, **options, out=residual), result)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_causal_chunks_match_full_clip(conv_device, stride, dilation):
    x, weight = make_operands((2, 12, 6, 7, 24), 40, (3, 3, 3), conv_device)
    conv_options = {"stride": (stride, 1, 1), "dilation": (dilation, 1, 1)}
    halo_frames = 2 * dilation
    full_result = bitlane.conv3d(x, weight, padding=1, causal=True, **conv_options)
    check_result(
        full_result,
        *compute_reference(
            F.pad(x, (0, 0) * 3 + (halo_frames, 0)), weight, padding=(0, 1, 1), **conv_options
        ),
    )

    chunks = [bitlane.conv3d(x[:, :4].contiguous(), weight, padding=1, causal=True, **conv_options)]
    for start in (4, 8):
        chunk, previous = x[:, start : start + 4].contiguous(), x[:, start - halo_frames : start]
        chunks.append(bitlane.conv3d(chunk, weight, padding=1, previous=previous, **conv_options))
    assert_same_bits(torch.cat(chunks, 1), full_result)


def slice_frames(quantized, frames):
    parts = (quantized.codes[:, frames], quantized.scales[:, frames])
    return QuantizedTensor(
        *parts, quantized.format, quantized.global_scale, "linear", quantized.rotated
    )


@pytest.mark.parametrize(("format", "rotate"), [("nvfp4", False), ("e0m3", True)])
@pytest.mark.parametrize("layout", ["swizzled", "linear"])
def test_fp4_channel_norm_and_causal_conv3d(device, format, rotate, layout):
    video = torch.randn(2, 48, 5, 6, 7, device=device).bfloat16()
    options = {"to": format, "global_scale": 2**-6, "layout": layout, "rotate": rotate}
    x = bitlane.channel_norm(video, torch.ones(48).to(video), activation="silu", **options)
    _, filters = make_operands(x.shape, 40, (3, 3, 3), device)
    weight = bitlane.quantize_weight(filters.flatten(1), format, rotate=rotate)
    result = bitlane.conv3d(x, weight, padding=1, kernel_size=3, causal=True)

    values = F.pad(producer_reference.decode(x), (0, 0) * 3 + (2, 0)).bfloat16()
    decoded = (
        producer_reference.make_weight_decoder(weight)(0).float().bfloat16().view(filters.shape)
    )
    check_result(result, *compute_reference(values, decoded, padding=(0, 1, 1)))
    if layout == "linear":
        last_chunk = slice_frames(x, slice(3, 5))
        last_chunk = QuantizedTensor(
            last_chunk.codes.contiguous(),
            last_chunk.scales.contiguous(),
            format,
            x.global_scale,
            "linear",
            rotate,
        )
        chunk = bitlane.conv3d(
            last_chunk, weight, padding=1, kernel_size=3, previous=slice_frames(x, slice(1, 3))
        )
        assert_same_bits(chunk, result[:, 3:])


def test_nan_affects_only_overlapping_windows(conv_device):
    x, weight = make_operands((2, 8, 8, 8), 8, (3, 3), conv_device)
    x[0, 7, 7, 3] = math.nan
    nan_mask = bitlane.conv2d(x, weight, padding=1).isnan()
    assert nan_mask[0, 6:, 6:].all()
    assert nan_mask.sum() == 4 * 8


@pytest.mark.parametrize(
    ("make_overrides", "message"),
    [
        (
            lambda t: {"x": t["x"][..., :3].contiguous()},
            "dimension -1 of x must be a positive multiple of 8",
        ),
        (lambda t: {"x": t["x"].float()}, "x must have dtype float16 or bfloat16, got float32"),
        (lambda t: {"x": t["x"][0]}, "x must have 5 dimensions"),
        (lambda t: {"x": t["x"].transpose(2, 3)}, "x must have equally spaced rows"),
        (lambda t: {"x": t["x"][..., :8]}, "x must be contiguous"),
        (lambda t: {"x": bitlane.quantize(t["x"], "fp8_block")}, "16-bit or 4-bit, got block FP8"),
        (lambda t: {"weight": t["weight"][:4]}, "of weight must be a positive multiple of 8"),
        (lambda t: {"weight": t["weight"][..., :8]}, "weight must have shape (8, 3, 3, 3, 16)"),
        (lambda t: {"weight": t["weight"].half()}, "weight must have dtype bfloat16"),
        (lambda t: {"kernel_size": 3}, "kernel_size must be given for a QuantizedWeight, and only"),
        (
            lambda t: {
                "weight": bitlane.quantize_weight(t["weight"].flatten(1), "nvfp4"),
                "kernel_size": 1,
            },
            "weight must have shape (8, 16), got (8, 432)",
        ),
        (lambda t: {"stride": 0}, "each stride must be from 1 to 1024, got 0"),
        (lambda t: {"padding": -1}, "each padding must be from 0 to 1024, got -1"),
        (lambda t: {"padding": (1, 1)}, "padding must be one number or 3, got (1, 1)"),
        (lambda t: {"padding": (1, 1, 1), "causal": True}, "padding must be one number or 2"),
        (lambda t: {"dilation": 4}, "cover the dilated kernel extent 9, got size 4 with padding 1"),
        (lambda t: {"padding": 0}, "out must have shape (2, 2, 3, 3, 8), got (2, 4, 5, 5, 8)"),
        (lambda t: {"previous": t["x"][:, :1]}, "previous must have shape (2, 2, 5, 5, 16)"),
        (lambda t: {"previous": t["x"][:, :2].half()}, "previous must have dtype bfloat16"),
        (
            lambda t: {"previous": bitlane.quantize(t["x"][:, :2].contiguous(), "nvfp4")},
            "the linear layout",
        ),
        (lambda t: {"bias": t["x"][0, 0, 0, 0]}, "bias must have shape (8,), got (16,)"),
        (lambda t: {"residual": t["x"]}, "residual must have shape (2, 4, 5, 5, 8)"),
    ],
)
def test_invalid_argument_leaves_output_unchanged(device, make_overrides, message):
    x, weight = make_operands((2, 4, 5, 5, 16), 8, (3, 3, 3), device)
    arguments = {"x": x, "weight": weight, "padding": 1, "out": x.new_full((2, 4, 5, 5, 8), 7)}
    with raises_error(message):
        bitlane.conv3d(**arguments | make_overrides(arguments))
    assert (arguments["out"] == 7).all()
