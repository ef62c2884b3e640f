import math

import pytest
import torch

import bitlane
from bitlane.testing import producer_reference
from support import OUTPUT_OPTIONS, assert_same_bits


def make_inputs(device, *shape, dtype=torch.bfloat16):
    x = torch.randn(shape, device=device).to(dtype)
    return x, *torch.randn(2, shape[1], device=device).to(dtype)


def compute_reference(x, weight, bias, activation):
    return producer_reference.ACTIVATIONS[activation](
        producer_reference.compute_norm(x.movedim(1, -1), False, 1e-6, weight=weight, bias=bias)
    )


@pytest.mark.parametrize("channels", [2, 7, 18, 96, 384, 1024, 4096])
@pytest.mark.parametrize(("dtype", "activation"), [(torch.bfloat16, "silu"), (torch.half, None)])
def test_16_bit_output(producer_device, channels, dtype, activation):
    x, weight, bias = make_inputs(producer_device, 2, channels, 3, 2, 6, dtype=dtype)
    result = bitlane.channel_norm(x, weight, bias, activation=activation)
    producer_reference.check(result.movedim(1, -1), compute_reference(x, weight, bias, activation))


@pytest.mark.parametrize("channels", [16, 96, 1024])
@pytest.mark.parametrize(
    "options", [options for options in OUTPUT_OPTIONS if "global_scale" in options]
)
def test_quantized_channels_last_output(producer_device, channels, options):
    x, weight, bias = make_inputs(producer_device, 2, channels, 3, 4, 7)
    channel_scale = torch.rand(channels, device=producer_device)
    result = bitlane.channel_norm(
        x, weight, bias, activation="silu", channel_scale=channel_scale, **options
    )
    producer_reference.check(result, compute_reference(x, weight, bias, "silu") * channel_scale)


@pytest.mark.parametrize("size", [(3, 5, 7), (4, 171, 171), (4, 170, 171)])
def test_odd_frame_sizes_and_sliced_input(device, size):
    x, weight, bias = make_inputs(device, 2, 32 if device == "cpu" else 160, *size)
    result = bitlane.channel_norm(x[:, :, 1:], weight, bias)
    producer_reference.check(
        result.movedim(1, -1), compute_reference(x[:, :, 1:], weight, bias, None)
    )


@pytest.mark.parametrize("reuse_cache", [False, True])
def test_cache_across_chunks(producer_device, reuse_cache):
    x, weight, _ = make_inputs(producer_device, 2, 42, 8, 4, 5)
    history = torch.zeros_like(x[:, :, :2])
    cache = None
    for chunk in x.split([1, 1, 3, 1, 2], 2):
        next_cache = (
            cache if reuse_cache and cache is not None else torch.full_like(x[:, :, :2], math.nan)
        )
        out = bitlane.channel_norm(
            chunk, weight, activation="silu", previous_cache=cache, next_cache=next_cache
        )
        history, cache = torch.cat([history, out], 2), next_cache
        assert_same_bits(cache, history[:, :, -2:])
    producer_reference.check(
        history[:, :, 2:].movedim(1, -1), compute_reference(x, weight, 0, "silu")
    )


def test_nan_affects_only_its_position(producer_device):
    x, weight, _ = make_inputs(producer_device, 1, 32, 1, 4, 4)
    x[0, 31, 0, 1, 2] = math.nan
    expected = x.isnan().any(1, keepdim=True).expand_as(x)
    assert torch.equal(bitlane.channel_norm(x, weight, activation="silu").isnan(), expected)
    quantized = bitlane.channel_norm(x, weight, to="nvfp4", global_scale="dynamic")
    assert torch.equal(quantized.dequantize().isnan(), expected.movedim(1, -1))


@pytest.mark.gpu("producers")
def test_offsets_exceed_32_bits():
    x = torch.zeros(1, 256, 33, 512, 512, dtype=torch.bfloat16, device="cuda")
    tail = x[:, :, -1:, -2:].normal_()
    weight = torch.ones_like(x[0, :, 0, 0, 0])
    expected = compute_reference(tail, weight, 0, None)
    producer_reference.check(
        bitlane.channel_norm(x, weight)[:, :, -1:, -2:].movedim(1, -1), expected
    )
    quantized = bitlane.channel_norm(x, weight, to="nvfp4", global_scale=1, layout="linear")
    quantized.codes, quantized.scales = quantized.codes[:, -1:, -2:], quantized.scales[:, -1:, -2:]
    producer_reference.check(quantized, expected)
