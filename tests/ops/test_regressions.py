"""Regression tests for bugs that kernel libraries have shipped, on every applicable operator.

Streams, graphs and devices are tested in test_runtime.py, views in test_recovery.py, and 32-bit
offset overflow in test_large_offsets.py or the operator's test file. The C++ tests cover the PDL
race with a kernel that launches its dependents early. Expected values are derived analytically.
"""

import math

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import producer_reference
from support import (
    FP8,
    assert_row_values,
    make_constant_operands,
    make_indices,
    make_int32_tensor,
    make_offsets,
    run_indexed_gemm,
)

ONES = 0x22  # Two E2M1 codes
SIXES = 0x77


def make_full(device, value, *shape, dtype=torch.bfloat16):
    return torch.full(shape, float(value), device=device).to(dtype)


def make_fp4_weight(device, shape, codes=ONES, scales=1, **options):
    *outer, k = shape
    parts = (
        make_full(device, codes, *outer, k // 2, dtype=torch.uint8),
        (make_full(device, 1, *outer, k // 16, dtype=torch.float32) * scales).to(FP8),
    )
    return QuantizedWeight(*parts, "nvfp4", **options)


def make_fp8_weight(device, *shape, scale=1):
    blocks = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    scales = make_full(device, scale, *blocks, dtype=torch.float32)
    return QuantizedWeight(make_full(device, 1, *shape, dtype=FP8), scales, "fp8_block")


# Each entry writes the 64 values of `row` in the output format that `options` selects.
PRODUCERS = {
    "quantize": lambda row, to, **options: bitlane.quantize(row[None], to, **options),
    "activation": lambda row, **options: bitlane.activation(
        row[None] ** 0, "relu2", channel_scale=row, **options
    ),
    "gated": lambda row, **options: bitlane.gated_activation(
        row[None] ** 0, row[None], activation="relu2", **options
    ),
    "rms_norm": lambda row, **options: bitlane.rms_norm(row[None] * 0, bias=row, **options),
    "layer_norm": lambda row, **options: bitlane.layer_norm(row[None] * 0, bias=row, **options),
    "channel_norm": lambda row, **options: bitlane.channel_norm(
        row.view(1, 64, 1, 1, 1) * 0, row, row, **options
    ),
    "FP8 linear": lambda row, **options: bitlane.linear(
        row[None] * 0, make_fp8_weight(row.device, 64, 64), row, **options
    ),
    "4-bit linear": lambda row, **options: bitlane.linear(
        row[None] * 0, make_fp4_weight(row.device, (64, 64)), row, **options
    ),
    "dense_gemm": lambda row, **options: bitlane.dense_gemm(
        row[None] * 0, row.repeat(64, 1), bias=row, **options
    ),
}
parametrize_producer = pytest.mark.parametrize("run_producer", PRODUCERS.values(), ids=PRODUCERS)


@parametrize_producer
def test_stale_scale_padding(kernel_set_device, run_producer):
    shape = (1, 1, 1, 1, 64) if run_producer is PRODUCERS["channel_norm"] else (1, 64)
    out = QuantizedTensor.empty(shape, "nvfp4", kernel_set_device)
    out.scales.fill_(0x7F)
    run_producer(make_full(kernel_set_device, 6, 64), to="nvfp4", global_scale=1, out=out)
    assert out.scales.tolist() == [0x38] * 4 + [0] * 508
    assert (out.codes == SIXES).all()
    assert out.global_scale.item() == 1


@parametrize_producer
@pytest.mark.parametrize("to", ["nvfp4", "e0m3", "fp8", "fp8_block"])
def test_zero_amax_does_not_produce_nan(kernel_set_device, run_producer, to):
    if run_producer is PRODUCERS["channel_norm"] and to == "fp8_block":
        pytest.skip("channel_norm has no block-FP8 output")
    scale = None if to == "fp8_block" else "dynamic"
    result = run_producer(make_full(kernel_set_device, 0, 64), to=to, global_scale=scale)
    assert_row_values(producer_reference.decode(result).view(1, 64), [0])


@parametrize_producer
def test_scale_overflow(kernel_set_device, run_producer):
    row = make_full(kernel_set_device, 8192, 64)
    clipped = run_producer(row, to="nvfp4", global_scale=1)
    assert clipped.scales[:4].tolist() == [0x7E] * 4
    assert_row_values(clipped.dequantize().view(1, 64), [2688])
    dynamic = run_producer(row, to="nvfp4", global_scale="dynamic")
    assert_row_values(dynamic.dequantize(torch.bfloat16).view(1, 64), [8192])


@parametrize_producer
def test_nan_propagates_to_its_block(kernel_set_device, run_producer):
    row = make_full(kernel_set_device, 6, 64)
    row[20] = math.nan
    result = run_producer(row, to="nvfp4", global_scale=1).dequantize().view(4, 16)
    assert result[1].isnan().all()
    if run_producer in [PRODUCERS[name] for name in ("quantize", "activation", "gated")]:
        assert_row_values(result, [6, math.nan, 6, 6])


# Each entry of FP4_WEIGHT_OPS multiplies `x` by an NVFP4 weight, which `make_weight` builds from
# its leading dimensions.


def multiply_with_conv2d(x, make_weight):
    def view_as_image(rows):
        return rows.view(1, 1, *rows.shape)

    if isinstance(x, QuantizedTensor):
        image = QuantizedTensor(view_as_image(x.codes), x.scales, "nvfp4")
    else:
        image = view_as_image(x)
    return bitlane.conv2d(image, make_weight(), kernel_size=1)[0, 0]


def multiply_with_moe(x, make_weight):
    """Passes sqrt(x) to `moe`, because the relu2 activation squares it."""
    rows, k = x.shape
    one_hot = torch.eye(k, device=x.device)[None]
    identity = bitlane.quantize_weight(one_hot * 6, "nvfp4", global_scale=1)
    identity = QuantizedWeight(identity.codes // 7 * 2, identity.scales, "nvfp4")
    down = make_weight(1)
    ids = torch.zeros(rows, 1, dtype=torch.int32, device=x.device)
    return bitlane.moe(x.sqrt(), identity, down, ids, ids + 1.0, activation="relu2")


FP4_WEIGHT_OPS = {
    "linear": lambda x, make_weight: bitlane.linear(x, make_weight()),
    "grouped_linear": lambda x, make_weight: bitlane.grouped_linear(
        x, make_weight(1), make_int32_tensor([x.shape[0]], x.device)
    ),
    "conv2d": multiply_with_conv2d,
    "dequantize": lambda x, make_weight: (
        producer_reference.decode(x) @ make_weight().dequantize().double().T
    ),
    "moe": multiply_with_moe,
}
parametrize_fp4_weight_op = pytest.mark.parametrize(
    "multiply", FP4_WEIGHT_OPS.values(), ids=FP4_WEIGHT_OPS
)


@parametrize_fp4_weight_op
def test_small_scales_decode_exactly(kernel_set_device, multiply):
    scales = torch.arange(128, device=kernel_set_device).clamp(max=126).byte().view(FP8)
    codes = (torch.arange(8, device=kernel_set_device) * 0x22 + 0x10).byte()

    def make_weight(*groups):
        parts = codes.repeat(*groups, 128, 8), scales[:, None].repeat(*groups, 1, 8)
        return QuantizedWeight(*parts, "nvfp4")

    code_values = torch.tensor(
        producer_reference.FP4_CODE_VALUES["nvfp4"], device=kernel_set_device
    )
    expected = torch.cat([code_values, -code_values]).repeat(8)[:, None] * scales.float()
    result = multiply(torch.eye(128, device=kernel_set_device).bfloat16(), make_weight)
    assert torch.equal(result.float(), expected)


@parametrize_fp4_weight_op
def test_global_scale_is_applied_before_downcast(kernel_set_device, multiply):
    global_scale = make_full(kernel_set_device, 2**-10, 1, dtype=torch.float32)
    result = multiply(
        make_full(kernel_set_device, 1, 3, 128, dtype=torch.float16),
        lambda *groups: make_fp4_weight(
            kernel_set_device, (*groups, 128, 128), SIXES, 448, global_scale=global_scale
        ),
    )
    assert_row_values(result, [336] * 3)


@parametrize_fp4_weight_op
@pytest.mark.parametrize(
    ("names", "global_scale"),
    [(("weight", "weight_scale_2"), 0.25), (("weight_packed", "weight_global_scale"), 4.0)],
)
def test_direct_and_reciprocal_checkpoint_scales(kernel_set_device, multiply, names, global_scale):
    def make_weight(*groups):
        ones = make_fp4_weight(kernel_set_device, (*groups, 128, 128))
        values = ones.codes, torch.tensor(global_scale, device=kernel_set_device)
        tensors = {**dict(zip(names, values, strict=True)), "weight_scale": ones.scales}
        return QuantizedWeight.from_state_dict(tensors, "nvfp4")

    assert_row_values(multiply(make_full(kernel_set_device, 1, 3, 128), make_weight), [32] * 3)


@pytest.mark.parametrize("name", ["linear", "grouped_linear", "conv2d"])
@pytest.mark.parametrize("k", [464, 480, 512])
def test_scale_padding_is_not_read(kernel_set_device, name, k):
    linear_scales = torch.full((70, k // 16), 0x38, dtype=torch.uint8, device=kernel_set_device)
    scales = producer_reference.swizzle(linear_scales)
    x = QuantizedTensor(
        make_full(kernel_set_device, SIXES, 70, k // 2, dtype=torch.uint8),
        scales.where(scales > 0, 0x7F),
        "nvfp4",
    )
    result = FP4_WEIGHT_OPS[name](
        x, lambda *groups: make_fp4_weight(kernel_set_device, (*groups, 128, k))
    )
    assert_row_values(result, [6 * k] * 70)
    assert_row_values(x.dequantize(), [6] * 70)
    assert_row_values(bitlane.gated_activation(x, x, activation="relu2"), [216] * 70)


def test_moe_uses_separate_gate_up_global_scales(kernel_set_device):
    global_scales = torch.tensor([[1 / 64, 1 / 32]], device=kernel_set_device)
    gate_up = make_fp4_weight(
        kernel_set_device, (1, 32, 128), gated=True, global_scale=global_scales
    )
    down = make_fp4_weight(kernel_set_device, (1, 128, 16), scales=1 / 16)
    ids = make_int32_tensor([[0]], kernel_set_device)
    result = bitlane.moe(make_full(kernel_set_device, 1, 1, 128), gate_up, down, ids, ids + 1.0)
    assert_row_values(result, [7.03125])  # 7.046 in bf16
    assert_row_values(gate_up.dequantize()[0], [1 / 64] * 16 + [1 / 32] * 16)


# Each entry of GROUPED_OPS uses constant operands: a row of group e outputs 128 * (e + 1). The
# padding rows of `x` contain NaN, which must not propagate to the result.


def make_fp4_expert_weight(groups, device):
    scales = torch.arange(1, groups + 1, device=device)[:, None, None]
    return make_fp4_weight(device, (groups, 128, 128), scales=scales)


def cast_to_fp8_block(x):
    return QuantizedTensor(x.to(FP8), x[:, :1].float(), "fp8_block")


def make_offsets_gemm(convert_input, make_weight):
    def multiply(x, counts):
        weight, offsets = make_weight(len(counts), x.device), make_offsets(counts, x.device)
        return bitlane.grouped_linear(convert_input(x), weight, offsets)

    return multiply


def make_fp8_expert_weight(groups, device):
    return make_constant_operands(groups, 0, device)[1]


def multiply_with_indices(x, counts):
    indices = make_indices(counts, x.device, len(x) - sum(counts))
    return run_indexed_gemm(
        cast_to_fp8_block(x), make_fp8_expert_weight(len(counts), x.device), indices
    )


def multiply_with_masks(x, counts):
    max_m, weight = max(counts) + 5, make_fp8_expert_weight(len(counts), x.device)
    is_valid = torch.arange(max_m, device=x.device) < make_int32_tensor(counts, x.device)[:, None]
    rows = x.new_full((len(counts), max_m, 128), math.nan)
    rows[is_valid] = x[: sum(counts)]
    out, a = torch.zeros_like(rows), (rows.to(FP8), rows[..., :1].float())
    bitlane.gemm.m_grouped_fp8_gemm_nt_masked(
        a, (weight.codes, weight.scales), out, make_int32_tensor(counts, x.device), max_m
    )
    assert not out[~is_valid].any()
    return torch.cat([out[is_valid], out.new_zeros(len(x) - sum(counts), 128)])


def make_moe_gemm(make_mean_weight, make_down_weight):
    def multiply(x, counts):
        ids = make_indices(counts, x.device, len(x) - sum(counts))[:, None]
        weights = make_mean_weight(len(counts), x.device), make_down_weight(len(counts), x.device)
        return bitlane.moe(x, *weights, ids, torch.ones_like(ids).float(), activation="relu2")

    return multiply


GROUPED_OPS = {
    "FP8 offsets": make_offsets_gemm(cast_to_fp8_block, make_fp8_expert_weight),
    "16-bit rows for FP8": make_offsets_gemm(lambda x: x, make_fp8_expert_weight),
    "4-bit offsets": make_offsets_gemm(lambda x: x, make_fp4_expert_weight),
    "4-bit rows": make_offsets_gemm(
        lambda x: bitlane.quantize(x, "nvfp4", global_scale=1 / 6), make_fp4_expert_weight
    ),
    "indices": multiply_with_indices,
    "masks": multiply_with_masks,
    "FP8 moe": make_moe_gemm(
        lambda groups, device: make_fp8_weight(device, groups, 128, 128, scale=1 / 128),
        make_fp8_expert_weight,
    ),
    "4-bit moe": make_moe_gemm(
        lambda groups, device: make_fp4_weight(device, (groups, 128, 128), scales=1 / 128),
        make_fp4_expert_weight,
    ),
}


@pytest.mark.parametrize("multiply", GROUPED_OPS.values(), ids=GROUPED_OPS)
@pytest.mark.parametrize("counts", [[1, 33], [128, 130, 65], [0, 3, 0, 0, 1], [0, 0, 0]])
def test_rows_use_their_group_and_are_independent(kernel_set_device, multiply, counts):
    expected = [128.0 * (group + 1) for group, count in enumerate(counts) for _ in range(count)]
    x = make_full(kernel_set_device, 1, len(expected) + 128, 128)
    x[len(expected) :] = math.nan
    assert_row_values(multiply(x, counts), expected + [0] * 128)
    if expected:
        x[2], expected[2] = math.nan, math.nan
        assert_row_values(multiply(x, counts), expected + [0] * 128)


@pytest.mark.parametrize("name", ["linear", "fused linear", "masked", "moe"])
def test_fp8_accumulator_is_promoted_to_fp32(kernel_set_device, name):
    row = torch.tensor([256] + [0] * 127 + [1] * 16256, device=kernel_set_device).to(FP8)
    ones = make_full(kernel_set_device, 1, 1, 64, 128, dtype=torch.float32)
    x = QuantizedTensor(row.repeat(64, 1), ones[0], "fp8_block")
    codes, scales = row.repeat(1, 128, 1), ones[:, :1]
    if name == "masked":
        result = make_full(kernel_set_device, 0, 64, 128)
        operands = (x.codes[None], ones), (codes, scales)
        bitlane.gemm.m_grouped_fp8_gemm_nt_masked(
            *operands, result[None], make_int32_tensor([64], kernel_set_device), 64
        )
    elif name == "moe":
        # gate_up scales the accumulator to 1 before relu2 squares it, and down scales it back.
        gate_up = QuantizedWeight(codes, scales / 81792, "fp8_block")
        down = make_fp8_weight(kernel_set_device, 1, 16384, 128, scale=81792 / 128)
        ids = make_int32_tensor([[0]] * 64, kernel_set_device)
        result = bitlane.moe(x, gate_up, down, ids, ids + 1.0, activation="relu2")
    else:
        weight = QuantizedWeight(codes[0], scales[0], "fp8_block")
        result = bitlane.linear(x, weight, activation="silu" if name == "fused linear" else None)
    assert_row_values(result, [81920] * 64)
