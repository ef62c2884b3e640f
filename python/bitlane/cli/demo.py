"""`bitlane demo`: an FP8 MoE layer and an NVFP4 feed-forward block."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..benchmarks import timing
from ..ops.linear import linear
from ..ops.moe import moe
from ..ops.norms import rms_norm
from ..ops.quantize_weight import quantize_weight
from ..testing import reference
from ..testing.case import WorkflowError, choose_device
from ..testing.families.moe import QWEN3, Model, run_bf16_moe


class Block(NamedTuple):
    low_bit: Callable[[], Tensor]
    bf16: Callable[[], Tensor]
    expected: Tensor
    max_error: float


def _make_random(*shape: int, fan_in: int = 1) -> Tensor:
    return torch.randn(shape).div_(fan_in**0.5).bfloat16()


def _apply_swiglu(merged: Tensor) -> Tensor:
    gate, up = merged.chunk(2, -1)
    return F.silu(gate) * up


def make_fp8_moe(model: Model, tokens: int) -> Block:
    print(
        f"\nFP8 MoE layer of {model.name}: top {model.top_k} of {model.experts} experts, "
        f"H {model.hidden}, I {model.intermediate}, {tokens} tokens"
    )
    print("sort and quantize -> gate and up GEMM with SwiGLU and quantize -> down GEMM -> combine")
    x = _make_random(tokens, model.hidden)
    gate_up = _make_random(model.experts, 2 * model.intermediate, model.hidden, fan_in=model.hidden)
    down = _make_random(model.experts, model.hidden, model.intermediate, fan_in=model.intermediate)
    weights, ids = torch.randn(tokens, model.experts).softmax(-1).topk(model.top_k)
    fp8 = (quantize_weight(gate_up, "fp8_block", gated=True), quantize_weight(down, "fp8_block"))

    expected = torch.zeros(x.shape)
    for expert in range(model.experts):
        token_indices, topk_indices = (ids == expert).nonzero(as_tuple=True)
        results = (
            _apply_swiglu(x[token_indices].float() @ gate_up[expert].float().T)
            @ down[expert].float().T
        )
        expected[token_indices] += weights[token_indices, topk_indices, None] * results
    # Rounding to E4M3 adds 2.6% error. The three GEMMs round two operands each: about 6.4% in all.
    return Block(
        partial(moe, x, *fp8, ids, weights),
        partial(run_bf16_moe, x, gate_up, down, ids, weights),
        expected,
        max_error=0.08,
    )


def make_nvfp4_feed_forward(name: str, hidden: int, intermediate: int, rows: int) -> Block:
    print(f"\nNVFP4 feed-forward block of {name}: H {hidden}, I {intermediate}, {rows} rows")
    print("residual norm and quantize -> gate and up GEMM with SwiGLU and quantize -> down GEMM")
    x, residual, norm_weight = (
        _make_random(rows, hidden),
        _make_random(rows, hidden),
        1 + _make_random(hidden) / 8,
    )
    gate_up = _make_random(2 * intermediate, hidden, fan_in=hidden)
    down = _make_random(hidden, intermediate, fan_in=intermediate)
    fp4_gate_up = quantize_weight(gate_up, "nvfp4", gated=True)
    fp4_down = quantize_weight(down, "nvfp4")
    output_options: dict[str, Any] = {"to": "nvfp4", "global_scale": 2.0**-5}  # For values up to 84

    def run_low_bit() -> Any:
        normed = rms_norm(x, norm_weight, residual=residual.clone(), **output_options)
        return linear(linear(normed, fp4_gate_up, activation="silu", **output_options), fp4_down)

    def run_pytorch(dtype: torch.dtype) -> Tensor:
        normed = F.rms_norm(residual.to(dtype) + x, (hidden,), norm_weight.to(dtype), 1e-6)
        return F.linear(_apply_swiglu(F.linear(normed, gate_up.to(dtype))), down.to(dtype))

    # Rounding to NVFP4 adds 9.5% error. Six roundings add up to about 23%.
    return Block(run_low_bit, lambda: run_pytorch(torch.bfloat16), run_pytorch(torch.float32), 0.28)


def _compare_with_bf16(block: Block, device: torch.device) -> None:
    replays = [timing.Replay([call], device) for call in (block.low_bit, block.bf16)]
    errors = [
        reference.compute_relative_error(replay.get_result(), block.expected) for replay in replays
    ]
    if not errors[0] < block.max_error:
        raise WorkflowError(f"the error against fp32 is {errors[0]:.3g}, above {block.max_error}")
    times = timing.measure(replays, device)

    print(f"{'':14}{'error vs fp32':>14}{'time':>14}")
    for label, error, microseconds in zip(("bitlane", "PyTorch bf16"), errors, times, strict=True):
        print(f"{label:14}{error:14.2e}{microseconds:11.1f} us")
    if device.type == "cuda":
        print(f"In a CUDA graph, bitlane runs at {times[1] / times[0]:.2f}x the speed of bf16.")


def run() -> None:
    device = choose_device("producers", "grouped_gemm", "packed_gemm", "moe")
    demos: dict[Callable[..., Block], tuple[Any, ...]] = {
        make_fp8_moe: (QWEN3, 1024),
        make_nvfp4_feed_forward: ("Llama-3-8B, decoding", 4096, 14336, 16),
    }
    if device.type == "cpu":
        print("The CPU path is for development and tests, not for speed.")
        model_name = "a small model"
        demos = {
            make_fp8_moe: (Model(model_name, 4, 256, 128, 2), 32),
            make_nvfp4_feed_forward: (model_name, 256, 512, 16),
        }
    torch.manual_seed(0)
    for make_block, size in demos.items():
        with device:
            block = make_block(*size)
        _compare_with_bf16(block, device)
