import math

import pytest
import torch

import bitlane
from bitlane.testing import producer_reference, reference
from support import OUTPUT_OPTIONS, assert_same_bits

ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu2"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 32), (67, 1536), (2, 5, 5760)])
def test_to_fp8_block(producer_device, shape, dtype, activation):
    x = (3 * torch.randn(shape, device=producer_device)).to(dtype)
    result = bitlane.gated_activation(x, activation=activation, to="fp8_block")
    expected = producer_reference.compute_gated_activation(x, activation)
    reference.check_fp8_block(result.codes, result.scales, expected, 2.0**-18)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_16_bit_output_over_full_gate_range(device, activation):
    gate = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(-1, 256)
    gate = gate.where(gate.abs() < (1e18 if activation == "relu2" else 1e30), 0)
    up = torch.full_like(gate, 1.5)
    expected = producer_reference.compute_gated_activation(torch.cat([gate, up], 1), activation)
    result = bitlane.gated_activation(gate, up, activation=activation)
    # Below 1e-15, the reference has cancellation error in 1 + tanh or 1 + erf.
    reference.require_within(
        result, expected, expected.abs() * (2.0**-8 + 2.0**-16) + 1e-14, "result"
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("options", OUTPUT_OPTIONS)
def test_output_formats_with_channel_scale(producer_device, activation, options):
    x = torch.randn(35, 2 * 208, device=producer_device).half()
    channel_scale = torch.rand(208, device=producer_device).half()
    options = {"activation": activation, "channel_scale": channel_scale, **options}
    expected = producer_reference.compute_gated_activation(x, activation) * channel_scale
    producer_reference.check(bitlane.gated_activation(x, **options), expected)
    expected = producer_reference.ACTIVATIONS[activation](x[:, :208].double()) * channel_scale
    producer_reference.check(bitlane.activation(x[:, :208], **options), expected)


@pytest.mark.parametrize("options", OUTPUT_OPTIONS)
def test_fp4_input(producer_device, options):
    x = torch.randn(130, 2 * 208, device=producer_device).half()
    merged = bitlane.quantize(x, "nvfp4")
    expected = producer_reference.compute_gated_activation(
        producer_reference.decode(merged), "silu"
    )
    producer_reference.check(bitlane.gated_activation(merged, **options), expected)

    gate = bitlane.quantize(x[:, :208], "nvfp4", layout="linear")
    up = bitlane.quantize(x[:, 208:], "e0m3", global_scale=1, rotate=True)
    expected = torch.nn.functional.silu(
        producer_reference.decode(gate)
    ) * producer_reference.decode(up)
    producer_reference.check(bitlane.gated_activation(gate, up, **options), expected)


def test_separate_gate_up_matches_merged(device):
    x = torch.randn(9, 512, device=device).half()
    assert_same_bits(
        bitlane.gated_activation(*x.chunk(2, 1), to="fp8_block"),
        bitlane.gated_activation(x, to="fp8_block"),
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_gate_propagates(device, activation):
    x = torch.zeros(3, 256, dtype=torch.bfloat16, device=device)
    x[1, 5] = math.nan
    values = bitlane.gated_activation(x, activation=activation, to="fp8_block").dequantize()
    assert values[1].isnan().all()
    assert (values[[0, 2]] == 0).all()


@pytest.mark.gpu("producers")
def test_row_offsets_exceed_32_bits():
    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1].normal_()
    for run_producer in (
        lambda rows: bitlane.gated_activation(rows, to="fp8_block"),
        lambda rows: bitlane.quantize(rows, "fp8_block"),
    ):
        full_result, last_row_result = run_producer(x), run_producer(x[-1:].clone())
        assert_same_bits([full_result.codes[-1:], full_result.scales[-1:]], last_row_result)
        assert not full_result.codes[:-1].view(torch.uint8).any()
    assert_same_bits(
        full_result.dequantize(torch.bfloat16)[-1:], last_row_result.dequantize(torch.bfloat16)
    )
