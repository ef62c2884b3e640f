"""Invalid arguments raise an error that names the cause, before any tensor is written."""

import dataclasses

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from calls import (
    FORMAT,
    make_dense_weight,
    make_expert_weight,
    make_fp4_weight,
    make_fp8_activations,
    make_inputs,
)
from support import FP8, indexed_gemm, raises_error


def make_misaligned(tensor):
    """Returns a tensor of the same shape that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def make_row_padded(tensor):
    """Returns a tensor of the same shape with four padding elements after each row."""
    return tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + 4))[..., :-4]


def make_column_major(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("a", lambda t: t.half(), "a must have dtype float8_e4m3fn, got float16"),
        (
            "b",
            lambda t: t.view(torch.float8_e5m2),
            "b must have dtype float8_e4m3fn, got float8_e5",
        ),
        ("a_scale", lambda t: t.double(), "a_scale must have dtype float32, got float64"),
        ("b_scale", lambda t: t.bfloat16(), "b_scale must have dtype float32, got bfloat16"),
        ("m_indices", lambda t: t.long(), "m_indices must have dtype int32, got int64"),
        ("out", lambda t: t.half(), "out must have dtype bfloat16, got float16"),
        ("a", lambda t: t[0], "a must have 2 dimensions, got shape (256,)"),
        ("b", lambda t: t[0], "b must have 3 dimensions, got shape (128, 256)"),
        ("a", lambda t: t[:, :128], "of a and b must be equal, got shapes (8, 128) and (3, 128,"),
        ("a", lambda t: t[:, :192], "of a must be a positive multiple of 128"),
        ("b", lambda t: t[:, :64], "dimension -2 of b must be a positive multiple of 128"),
        ("b", lambda t: t[:, :0], "got shape (3, 0, 256)"),
        ("b", lambda t: t[:0], "got shape (0, 128, 256)"),
        ("a_scale", lambda t: t.T, "a_scale must have shape (8, 2), got (2, 8)"),
        ("b_scale", lambda t: t[:2], "b_scale must have shape (3, 1, 2), got (2, 1, 2)"),
        ("m_indices", lambda t: t[1:], "m_indices must have shape (8,), got (7,)"),
        ("m_indices", lambda t: t.repeat(2)[::2], "m_indices must have contiguous rows"),
        ("out", lambda t: t[1:], "out must have shape (8, 128), got (7, 128)"),
        ("out", lambda t: t[:1].expand(8, -1), "out must have contiguous rows that do not overlap"),
        ("a", make_misaligned, "a must be aligned to 16 bytes, but starts 1 bytes past"),
        ("b", make_misaligned, "b must be aligned to 16 bytes"),
        ("out", make_misaligned, "out must be aligned to 16 bytes, but starts 2 bytes past"),
        (
            "a",
            make_row_padded,
            "the rows of a must be aligned to 16 bytes, but are 260 bytes apart",
        ),
        (
            "a",
            make_column_major,
            "a must have contiguous rows that do not overlap, got shape (8, 256)",
        ),
        ("b", make_column_major, "b must have equally spaced rows"),
        ("scale_granularity_mnk", lambda _: (128, 128, 128), "got (128, 128, 128)"),
    ],
)
def test_indexed_gemm_rejects_invalid_argument(device, name, transform, message):
    inputs = make_inputs(8, device)
    arguments = {
        "a": inputs["codes"],
        "b": inputs["weight"],
        "a_scale": inputs["scales"],
        "b_scale": inputs["weight_scales"],
        "m_indices": inputs["indices"],
        "out": torch.empty(8, 128, dtype=torch.bfloat16, device=device),
    }
    arguments[name] = transform(arguments.get(name))
    arguments["out"].zero_()
    with raises_error(message):
        indexed_gemm(**arguments)
    assert not arguments["out"].any()


def call_indexed_gemm(inputs, **options):
    return indexed_gemm(
        inputs["codes"],
        inputs["weight"],
        inputs["scales"],
        inputs["weight_scales"],
        inputs["indices"],
        **options,
    )


def quantize_fp8_block(x, **options):
    return bitlane.quantize(x, FORMAT, **options)


def call_rms_norm(inputs, **options):
    """Passes an input tensor as the residual, which a rejected call must leave unchanged."""
    return bitlane.rms_norm(inputs["x"].clone(), residual=inputs["x"], **options)


def call_channel_norm(inputs, **options):
    return bitlane.channel_norm(
        inputs["x"].view(2, 16, 4, 4, 4), inputs["channels"][:16], **options
    )


def make_fp4_output(inputs, **transforms):
    out = QuantizedTensor.empty((8, 256), "nvfp4", inputs["x"].device)
    return dataclasses.replace(
        out, **{name: transform(getattr(out, name)) for name, transform in transforms.items()}
    )


INVALID_CALLS = {
    "global_scale must be given": lambda t: call_rms_norm(t, to="nvfp4"),
    "global_scale is only for": lambda t: call_rms_norm(t, to=FORMAT, global_scale=1),
    "a tensor or 'dynamic', got -1.0": lambda t: call_rms_norm(t, to="fp8", global_scale=-1.0),
    "global_scale must have one element": lambda t: call_rms_norm(
        t, to="fp8", global_scale=t["scales"]
    ),
    "out.global_scale must be a tensor unless": lambda t: call_rms_norm(
        t, global_scale=2, out=make_fp4_output(t, global_scale=lambda _: None)
    ),
    "at least 2048 bytes, got shape (2047,)": lambda t: call_rms_norm(
        t, global_scale=1, out=make_fp4_output(t, scales=lambda s: s[:-1])
    ),
    "out.scales must be contiguous and aligned": lambda t: call_rms_norm(
        t, global_scale=1, out=make_fp4_output(t, scales=make_misaligned)
    ),
    "out must have the format, layout and rotation": lambda t: call_rms_norm(
        t, to="e0m3", global_scale=1, out=make_fp4_output(t)
    ),
    "layout must be one of": lambda t: call_rms_norm(t, to="nvfp4", global_scale=1, layout="tiled"),
    "can only be rotated in a 4-bit format": lambda t: call_rms_norm(t, to=FORMAT, rotate=True),
    "channel_scale must have shape (256,)": lambda t: call_rms_norm(
        t, channel_scale=t["channels"][:16]
    ),
    "weight must have dtype bfloat16": lambda t: call_rms_norm(t, weight=t["channels"].float()),
    "For x of shape (8, 256), got (3, 256)": lambda t: call_rms_norm(t, scale=t["x"][:3].clone()),
    "shift must have the 2 batch items": lambda t: call_rms_norm(
        t, scale=t["x"][:2].clone(), shift=t["x"][:4].clone()
    ),
    "eps must be finite and not negative, got -1": lambda t: call_rms_norm(t, eps=-1),
    "one_plus_weight needs a weight": lambda t: call_rms_norm(t, one_plus_weight=True),
    "out must not overlap residual": lambda t: call_rms_norm(t, out=t["x"]),
    "residual must not overlap x": lambda t: bitlane.rms_norm(t["x"], residual=t["x"]),
    "residual_gate needs a residual": lambda t: bitlane.rms_norm(t["x"], residual_gate=t["x"]),
    "at most 32768 elements": lambda t: bitlane.rms_norm(t["x"].new_empty(1, 32784)),
    "x must be in NCDHW order": lambda t: bitlane.channel_norm(
        t["x"].view(2, 4, 4, 4, 16).movedim(-1, 1), t["channels"][:16]
    ),
    "cannot write block FP8": lambda t: call_channel_norm(t, to=FORMAT),
    "next_cache must have shape (2, 16, 2, 4, 4)": lambda t: call_channel_norm(
        t, next_cache=t["x"].clone()
    ),
    "x and up must both be 16-bit or both 4-bit": lambda t: bitlane.gated_activation(
        t["x"], make_fp4_output(t)
    ),
    "out_dtype must be torch.bfloat16, got torch.float16": lambda t: call_indexed_gemm(
        t, out_dtype=torch.float16
    ),
    "out must not overlap a in memory": lambda t: call_indexed_gemm(
        t, out=t["codes"].view(torch.bfloat16)
    ),
    "b must have 3 dimensions, got shape (256,)": lambda t: call_indexed_gemm(
        {**t, "weight": t["weight"][0, 0]}
    ),
    "x must have dtype float32 or float16 or bfloat16, got float64": lambda t: quantize_fp8_block(
        t["w"].double()
    ),
    "x must have 1 to 8 dimensions, got shape ()": lambda t: quantize_fp8_block(t["x"][0, 0]),
    "of x must be a positive multiple of 16, up to 16777216, got shape (8, 24)": lambda t: (
        quantize_fp8_block(t["x"][:, :24])
    ),
    "got shape (8, 0)": lambda t: quantize_fp8_block(t["x"][:, :0]),
    "x must be aligned to 16 bytes": lambda t: quantize_fp8_block(make_misaligned(t["x"])),
    "x must have contiguous rows": lambda t: quantize_fp8_block(make_column_major(t["x"])),
    "x must have equally spaced rows": lambda t: quantize_fp8_block(t["x"].view(2, 4, 256)[:, :3]),
    "x may have at most 1073741824 rows": lambda t: quantize_fp8_block(
        t["x"][:1].expand(2**31, -1), out=make_fp8_activations(t)
    ),
    "format must be one of": lambda t: bitlane.quantize(t["x"], "int4"),
    "out must be a QuantizedTensor": lambda t: quantize_fp8_block(t["x"], out=t["codes"]),
    "out.codes must have shape (4, 256), got (8, 256)": lambda t: quantize_fp8_block(
        t["x"][:4], out=make_fp8_activations(t)
    ),
    "out.codes must not overlap x": lambda t: quantize_fp8_block(
        t["x"], out=QuantizedTensor(t["x"].view(FP8)[:, :256], t["scales"], FORMAT)
    ),
    "activation must be one of": lambda t: bitlane.gated_activation(t["x"], activation="tanh"),
    "x must be a positive multiple of 32": lambda t: bitlane.gated_activation(t["x"][:, :48]),
    "up must have shape (8, 256)": lambda t: bitlane.gated_activation(t["x"], t["x"][:4]),
    "up must have dtype bfloat16": lambda t: bitlane.gated_activation(t["x"], t["x"].half()),
    "out must not overlap x": lambda t: bitlane.gated_activation(t["x"], out=t["x"][:, :128]),
    "w must have 2 to 3 dimensions": lambda t: bitlane.quantize_weight(t["w"][0], FORMAT),
    "-2 of w must be a positive multiple of 32": lambda t: bitlane.quantize_weight(
        t["w"][:16], FORMAT, gated=True
    ),
    "out must have dtype float32 or": lambda t: make_fp8_activations(t).dequantize(torch.float64),
    "tensors must hold 'weight_scale_inv'": lambda t: QuantizedWeight.from_state_dict(
        {"weight": t["weight"]}, FORMAT
    ),
    "weight must be a QuantizedWeight, got Tensor": lambda t: bitlane.linear(t["x"], t["w"]),
    "weight must have 2 dimensions": lambda t: bitlane.linear(t["x"], make_expert_weight(t)),
    "weight must have 3 dimensions": lambda t: bitlane.grouped_linear(
        t["x"], make_dense_weight(t), t["offsets"]
    ),
    "of x and weight must be equal": lambda t: bitlane.linear(
        t["x"][:, :128], make_dense_weight(t)
    ),
    "bias must have dtype bfloat16": lambda t: bitlane.linear(
        t["x"], make_dense_weight(t), t["bias"][0].half()
    ),
    "bias must have shape (128,)": lambda t: bitlane.linear(
        t["x"], make_dense_weight(t), t["bias"]
    ),
    "offsets must have shape (3,)": lambda t: bitlane.grouped_linear(
        t["x"], make_expert_weight(t), t["offsets"][1:]
    ),
    "offsets must have dtype int32": lambda t: bitlane.grouped_linear(
        t["x"], make_expert_weight(t), t["offsets"].long()
    ),
    "weight.scales must have shape (2, 2)": lambda t: bitlane.linear(
        t["x"], QuantizedWeight(t["weight"][0], t["weight_scales"][0], FORMAT, gated=True)
    ),
    "x must have dtype float16 or bfloat16, got float32": lambda t: bitlane.linear(
        t["w"], make_dense_weight(t)
    ),
    "x must be 16-bit or in the weight's format NVFP4, got block FP8": lambda t: bitlane.linear(
        make_fp8_activations(t), make_fp4_weight(t)
    ),
    "in the weight's format NVFP4, got E0M3": lambda t: bitlane.linear(
        bitlane.quantize(t["x"], "e0m3"), make_fp4_weight(t)
    ),
    "in the weight's format NVFP4, got rotated NVFP4": lambda t: bitlane.linear(
        bitlane.quantize(t["x"], "nvfp4", rotate=True), make_fp4_weight(t)
    ),
    "in the weight's format rotated NVFP4, got NVFP4": lambda t: bitlane.linear(
        make_fp4_output(t), make_fp4_weight(t, rotated=True)
    ),
    "static FP8 or in the weight's format block FP8, got NVFP4": lambda t: bitlane.linear(
        make_fp4_output(t), make_dense_weight(t)
    ),
    "equal, got shapes (8, 240) and (128, 256)": lambda t: bitlane.linear(
        t["x"][:, :240], make_fp4_weight(t)
    ),
    "needs a weight that was built with gated=True": lambda t: bitlane.linear(
        t["x"], make_dense_weight(t), activation="silu", gated=True
    ),
    "global_scale must be given for this format": lambda t: bitlane.linear(
        t["x"], make_fp4_weight(t), to="nvfp4"
    ),
    "16 must divide the rows of each matrix of the weight, got 8": lambda t: bitlane.linear(
        t["x"], bitlane.quantize_weight(t["w"][:16], "nvfp4", True), to="nvfp4", global_scale=1
    ),
    "128 must divide the rows of each matrix": lambda t: bitlane.linear(
        t["x"], make_fp4_weight(t, gated=True), to=FORMAT
    ),
    "out must have out_dtype, torch.float16, got fp8_block": lambda t: bitlane.linear(
        t["x"], make_dense_weight(t), to=FORMAT, out_dtype=torch.float16
    ),
    "-2 of w must be a positive multiple of 8": lambda t: bitlane.quantize_weight(
        t["w"][:12], "nvfp4"
    ),
    "at most 524288 elements in 4 bits": lambda t: bitlane.quantize_weight(
        t["w"].new_empty(8, 2**19 + 16), "nvfp4"
    ),
    "can only have a global scale, a rotation": lambda t: bitlane.quantize_weight(
        t["w"], FORMAT, rotate=True
    ),
    "one for each group, or shape (1,), got (8, 2)": lambda t: bitlane.quantize_weight(
        t["w"], "nvfp4", global_scale=t["scales"]
    ),
    "scales must not have a sign bit, got the byte 0xfe": lambda t: QuantizedWeight(
        make_fp4_weight(t).codes, torch.full_like(t["w"], -448).to(FP8), "nvfp4"
    ),
    "scales must have shape (128, 16), got (128, 8)": lambda t: QuantizedWeight(
        make_fp4_weight(t).codes, make_fp4_weight(t).scales[:, :8], "nvfp4"
    ).dequantize(),
    "the format of a checkpoint must be one of": lambda t: bitlane.quantize_weight(
        t["w"], "e0m3"
    ).state_dict(),
    "must not hold 'pre_quant_scale'": lambda t: QuantizedWeight.from_state_dict(
        {**make_fp4_weight(t).state_dict(), "pre_quant_scale": t["channels"]}, "nvfp4"
    ),
    "the variant of producers must be from 0": lambda t: bitlane.variants.forced(
        "producers", 99
    ).__enter__(),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_leaves_inputs_unchanged(device, message):
    inputs = make_inputs(8, device)
    original_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
    with raises_error(message):
        INVALID_CALLS[message](inputs)
    for name, tensor in inputs.items():
        assert torch.equal(tensor.float(), original_inputs[name].float())
