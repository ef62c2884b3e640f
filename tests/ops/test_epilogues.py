"""Tests of the fused epilogues of the block-FP8 and mixed-input GEMMs.

Operands are small integers times powers of two. Accumulation is then exact in any order, so the
producers' error bounds apply to the results.
"""

import math

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import producer_reference, reference
from bitlane.testing.producer_reference import compute_exact_gemm
from support import (
    FP8,
    OUTPUT_OPTIONS,
    GuardedOutput,
    assert_row_values,
    make_indices,
    make_offsets,
)

COUNTS, PADDING_ROWS, K = [3, 0, 150, 41], 2, 1040
ROWS = sum(COUNTS) + PADDING_ROWS


def sample_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def sample_powers_of_two(*shape):
    return torch.randint(-1, 1, shape).exp2()


def make_fp8_problem(part_n, gated, indices):
    part_count, k_blocks = 2 if gated else 1, math.ceil(K / 128)
    x = QuantizedTensor(
        sample_integers(ROWS, K).to(FP8), sample_powers_of_two(ROWS, k_blocks), "fp8_block"
    )
    codes = sample_integers(len(COUNTS), part_count, part_n, K).to(FP8)
    scales = sample_powers_of_two(len(COUNTS), part_count, math.ceil(part_n / 128), k_blocks) / 64
    accumulators = [
        reference.compute_grouped_gemm(x.codes, x.scales, codes[:, part], scales[:, part], indices)[
            0
        ]
        for part in range(part_count)
    ]
    weight = QuantizedWeight(codes.flatten(1, 2), scales.flatten(1, 2), "fp8_block", gated)
    return x, weight, torch.cat(accumulators, 1)


def make_fp4_problem(part_n, gated, indices):
    part_count = 2 if gated else 1
    x = sample_integers(ROWS, K).bfloat16()
    codes = torch.randint(256, (len(COUNTS), part_count * part_n, K // 2), dtype=torch.uint8)
    scales = sample_powers_of_two(len(COUNTS), part_count * part_n, K // 16).to(FP8)
    global_scale = sample_powers_of_two(len(COUNTS), part_count) / 128
    weight = QuantizedWeight(codes, scales, "nvfp4", gated, global_scale=global_scale)
    return x, weight, compute_exact_gemm(x, weight, indices)[0]


def run_and_check(make_problem, device, part_n, gated, activation, **options):
    indices = make_indices(COUNTS, device, PADDING_ROWS)
    with torch.device(device):
        x, weight, expected = make_problem(part_n, gated, indices)
        bias = torch.randn(len(COUNTS), weight.shape[1]).bfloat16()
    expected[:-PADDING_ROWS] += bias[indices[:-PADDING_ROWS]]
    if gated and activation:
        expected = producer_reference.compute_gated_activation(expected, activation)
    else:
        expected = producer_reference.ACTIVATIONS[activation](expected)
    result = bitlane.grouped_linear(
        x, weight, make_offsets(COUNTS, device), bias, activation=activation, **options
    )
    producer_reference.check(result, expected * options.get("channel_scale", 1))


def check_all_outputs(make_problem, device, gated):
    for options in sorted(OUTPUT_OPTIONS, key=lambda options: options.get("to") == "fp8_block"):
        run_and_check(make_problem, device, 272, gated, "silu", **options)


@pytest.mark.parametrize("gated", [False, True])
def test_fp8_gemm_output_formats(gemm_device, gated):
    check_all_outputs(make_fp8_problem, gemm_device, gated)


@pytest.mark.parametrize("gated", [False, True])
def test_mixed_input_gemm_output_formats(mixed_input_device, gated):
    check_all_outputs(make_fp4_problem, mixed_input_device, gated)


@pytest.mark.parametrize("make_problem", [make_fp8_problem, make_fp4_problem])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "relu2"])
def test_activations(device, make_problem, gated, activation):
    channel_scale = torch.rand(256 if gated and not activation else 128, device=device) + 0.5
    run_and_check(
        make_problem, device, 128, gated, activation, to="fp8_block", channel_scale=channel_scale
    )


@pytest.mark.parametrize("gated", [False, True])
def test_n_not_multiple_of_16(mixed_input_device, gated):
    guarded = GuardedOutput(ROWS, 136, mixed_input_device)
    run_and_check(make_fp4_problem, mixed_input_device, 136, gated, "gelu", out=guarded.out)
    guarded.assert_margin_intact()


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16])
def test_fp16_input_with_fp16_or_bf16_output(mixed_input_device, out_dtype):
    indices = make_indices(COUNTS, mixed_input_device, PADDING_ROWS)
    with torch.device(mixed_input_device):
        x, weight, accumulators = make_fp4_problem(272, True, indices)
    offsets = make_offsets(COUNTS, mixed_input_device)
    result = bitlane.grouped_linear(
        x.half(), weight, offsets, activation="silu", out_dtype=out_dtype
    )
    assert result.dtype is out_dtype
    producer_reference.check(
        result, producer_reference.compute_gated_activation(accumulators, "silu")
    )


def test_stale_scale_padding_is_overwritten(device):
    out = QuantizedTensor.empty((ROWS, 80), "nvfp4", device)
    out.scales.fill_(0x7F)
    run_and_check(make_fp4_problem, device, 80, True, "silu", out=out, global_scale=0.5)


def make_gated_ones(device):
    """Returns operands whose gate and up accumulators are both 128 before the global scales."""
    with torch.device(device):
        codes = torch.full((32, 64), 0x22, dtype=torch.uint8)
        scale = torch.tensor([1 / 64, 1 / 32])
        weight = QuantizedWeight(
            codes, torch.ones(32, 8).to(FP8), "nvfp4", True, global_scale=scale
        )
        return torch.ones(3, 128).half(), weight


def test_separate_gate_up_global_scales(mixed_input_device):
    assert_row_values(
        bitlane.linear(*make_gated_ones(mixed_input_device), activation="silu"), [7.046875] * 3
    )


def test_nan_gate_propagates_through_relu2(mixed_input_device):
    x, weight = make_gated_ones(mixed_input_device)
    x[1, 7] = math.nan
    result = bitlane.linear(x, weight, activation="relu2", to="nvfp4", global_scale=2 / 3)
    assert_row_values(result.dequantize(torch.float16), [16, math.nan, 16])
