"""One small call of every public operator, for tests of their common properties."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from support import indexed_gemm

FORMAT = "fp8_block"


def make_inputs(rows, device):
    """Returns the inputs of `CALLS` as plain tensors, which a test can overwrite in place."""
    with torch.device(device):
        x = torch.randn(rows, 256).bfloat16()
        quantized = bitlane.quantize(x, FORMAT)
        weight = bitlane.quantize_weight(torch.randn(3, 128, 256), FORMAT)
        down = bitlane.quantize_weight(torch.randn(3, 256, 128), FORMAT)
        indices = torch.randint(3, (rows,)).sort().values
        return {
            "x": x,
            "channels": torch.randn(256).bfloat16(),
            "global_scale": torch.rand(1) / 100 + 0.01,
            "w": torch.randn(32, 256),
            "w_bf16": torch.randn(32, 256).bfloat16(),
            "codes": quantized.codes,
            "scales": quantized.scales,
            "weight": weight.codes,
            "weight_scales": weight.scales,
            "fp4_codes": torch.randint(256, (3, 128, 128), dtype=torch.uint8),
            "fp4_scales": torch.randint(0x20, 0x40, (3, 128, 16), dtype=torch.uint8),
            "bias": torch.randn(3, 128).bfloat16(),
            "down": down.codes,
            "down_scales": down.scales,
            "topk_ids": torch.randint(-1, 3, (rows, 2)),
            "topk_weights": torch.rand(rows, 2),
            "indices": indices.int(),
            "offsets": indices.bincount(minlength=3).cumsum(0).int(),
        }


def make_fp8_activations(inputs):
    return QuantizedTensor(inputs["codes"], inputs["scales"], FORMAT)


def make_expert_weight(inputs):
    return QuantizedWeight(inputs["weight"], inputs["weight_scales"], FORMAT)


def make_dense_weight(inputs):
    return QuantizedWeight(inputs["weight"][0], inputs["weight_scales"][0], FORMAT)


def make_fp4_weight(inputs, group_index=0, **options):
    parts = (inputs["fp4_codes"][group_index], inputs["fp4_scales"][group_index])
    return QuantizedWeight(
        *parts, "nvfp4", global_scale=inputs["global_scale"], validate=False, **options
    )


def run_residual_norm(inputs):
    residual = inputs["x"].clone()
    options = {
        "residual": residual,
        "gate": inputs["channels"],
        "global_scale": inputs["global_scale"],
    }
    return bitlane.rms_norm(inputs["x"], inputs["channels"], to="nvfp4", **options), residual


def run_cached_channel_norm(inputs):
    x = inputs["x"].view(-1, 16, 1, 4, 4)
    cache = x.repeat(1, 1, 2, 1, 1)
    return bitlane.channel_norm(
        x, inputs["channels"][:16], previous_cache=cache.neg(), next_cache=cache
    ), cache


def make_fp4_activations(inputs):
    codes = inputs["codes"].view(torch.uint8)
    return QuantizedTensor(codes[:, :128], codes[:, :16] // 4, "nvfp4", inputs["global_scale"])


def run_fp8_moe(inputs):
    down = QuantizedWeight(inputs["down"], inputs["down_scales"], FORMAT)
    routing = (inputs["topk_ids"], inputs["topk_weights"])
    return bitlane.moe(inputs["x"], make_expert_weight(inputs), down, *routing, activation="relu2")


def run_fp4_moe(inputs):
    parts = (
        inputs["fp4_codes"].view(3, 256, 64)[..., :32],
        inputs["fp4_scales"].view(3, 256, 8)[..., :4],
    )
    down = QuantizedWeight(*parts, "nvfp4", validate=False)
    gate_up = make_fp4_weight(inputs, slice(None), gated=True)
    return bitlane.moe(
        inputs["x"], gate_up, down, inputs["topk_ids"], inputs["topk_weights"], limit=7.0
    )


def run_causal_conv3d(inputs):
    x = inputs["x"].view(1, -1, 2, 2, 64)
    previous = inputs["channels"].view(1, 1, 2, 2, 64)
    quantized = bitlane.quantize(x, "nvfp4", global_scale=inputs["global_scale"])
    return bitlane.conv3d(
        quantized, make_fp4_weight(inputs), kernel_size=(2, 1, 2), previous=previous
    )


def run_masked_gemm(inputs):
    a = (inputs["codes"].repeat(3, 1, 1), inputs["scales"].repeat(3, 1, 1))
    out = inputs["x"].new_zeros(3, len(inputs["x"]), 128)
    bitlane.gemm.m_grouped_fp8_gemm_nt_masked(
        a, (inputs["weight"], inputs["weight_scales"]), out, inputs["offsets"], 8
    )
    return out


ROW_CALLS = {
    "moe": run_fp8_moe,
    "route": lambda t: bitlane.route(t["x"], 6),
    "dense_gemm": lambda t: bitlane.dense_gemm(t["x"], t["w_bf16"], split_k=2),
    "conv2d": lambda t: bitlane.conv2d(
        t["x"].view(-1, 4, 4, 16), t["w_bf16"].view(32, 4, 4, 16), padding=1
    ),
    "dynamic quantize": lambda t: bitlane.quantize(t["x"], "e0m3", rotate=True),
    "activation": lambda t: bitlane.activation(t["x"], "relu2", to="fp8", global_scale=0.5),
    "rms_norm": run_residual_norm,
    "layer_norm": lambda t: bitlane.layer_norm(t["x"], scale=t["x"], to=FORMAT),
    "styled norm": lambda t: bitlane.flashrt.adaptive_rms_norm_nvfp4_bf16(
        t["x"][:, :64], t["x"][:, 64:]
    ),
    "channel_norm": run_cached_channel_norm,
    "gated_activation of 4 bits": lambda t: bitlane.gated_activation(make_fp4_activations(t)),
    "dequantize 4 bits": lambda t: make_fp4_activations(t).dequantize(),
    "static FP8 linear": lambda t: bitlane.linear(
        QuantizedTensor(t["codes"], None, "fp8", t["global_scale"]), make_dense_weight(t)
    ),
    "quantize": lambda t: bitlane.quantize(t["x"], FORMAT),
    "gated_activation": lambda t: bitlane.gated_activation(t["x"], to=FORMAT),
    "gated_activation to 16 bits": lambda t: bitlane.gated_activation(t["x"], t["x"]),
    "dequantize": lambda t: make_fp8_activations(t).dequantize(),
    "linear": lambda t: bitlane.linear(t["x"], make_dense_weight(t), t["bias"][0]),
    "grouped_linear": lambda t: bitlane.grouped_linear(
        make_fp8_activations(t), make_expert_weight(t), t["offsets"], t["bias"]
    ),
    "indexed_gemm": lambda t: indexed_gemm(
        t["codes"], t["weight"], t["scales"], t["weight_scales"], t["indices"]
    ),
}
CALLS = {
    **ROW_CALLS,
    "4-bit moe": run_fp4_moe,
    "fused dense_gemm": lambda t: bitlane.dense_gemm(t["x"].float(), t["w"], to=FORMAT),
    "causal conv3d": run_causal_conv3d,
    "masked_gemm": run_masked_gemm,
    "NVFP4 linear": lambda t: bitlane.linear(
        bitlane.quantize(t["x"], "nvfp4"), make_fp4_weight(t), t["bias"][0]
    ),
    "fused FP8 linear": lambda t: bitlane.linear(
        t["x"], make_dense_weight(t), activation="gelu", to=FORMAT
    ),
    "4-bit linear": lambda t: bitlane.linear(t["x"], make_fp4_weight(t), t["bias"][0]),
    "rotated linear": lambda t: bitlane.linear(t["x"], make_fp4_weight(t, rotated=True)),
    "4-bit experts": lambda t: bitlane.grouped_linear(
        make_fp4_activations(t),
        make_fp4_weight(t, slice(None), gated=True),
        t["offsets"],
        activation="silu",
        to="nvfp4",
        global_scale="dynamic",
    ),
    "quantize_weight to 4 bits": lambda t: bitlane.quantize_weight(t["w"], "e0m3", gated=True),
    "dequantize 4-bit weight": lambda t: make_fp4_weight(t).dequantize(),
    "quantize_weight": lambda t: bitlane.quantize_weight(t["w"], FORMAT),
    "dequantize weight": lambda t: make_expert_weight(t).dequantize(),
}


def record_operator_calls(name, rows, device):
    """Runs `CALLS[name]` and returns its (operator, arguments) pairs, including output tensors."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "bitlane":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    inputs = make_inputs(rows, device)
    with Recorder():
        CALLS[name](inputs)
    assert calls
    return calls
