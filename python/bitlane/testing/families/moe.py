"""Cases for the MoE layer."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.moe import moe
from ...ops.producers import gated_activation, quantize
from ...ops.quantize_weight import quantize_weight
from ...quantized_weight import QuantizedWeight
from .. import moe_reference, reference
from ..case import Baseline, Case, Inputs
from ..reference import BLOCK


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    hidden: int
    intermediate: int
    top_k: int


QWEN3 = Model("Qwen3-30B", 128, 2048, 768, 8)
DEEPSEEK = Model("DeepSeek-V3 shard", 32, 7168, 2048, 8)
EXTENDED_MODELS = [
    Model("Mixtral", 8, 4096, 14336, 2),
    Model("GPT-OSS-20B", 32, 2880, 2880, 4),
    Model("Qwen3-Next", 512, 2048, 512, 10),
]


def make_random_experts(
    model: Model, format: str, device: torch.device | str, gated: bool = True, **options: Any
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """Returns `gate_up` and `down`, scaled so that activations keep a magnitude of about 1.
    `options` are passed to `quantize_weight`."""

    def make_weight(n: int, k: int, gated: bool) -> QuantizedWeight:
        w = torch.randn(model.experts, n, k, dtype=torch.bfloat16, device=device)
        return quantize_weight(w.div_(k**0.5), format, gated, **options)

    return (
        make_weight((1 + gated) * model.intermediate, model.hidden, gated),
        make_weight(model.hidden, model.intermediate, False),
    )


def sample_typical_routing(model: Model, tokens: int, skew: float) -> Tensor:
    """Returns distinct expert IDs for each token. The i-th most popular expert is sampled in
    proportion to `i ** -skew`.

    The run time depends on the number of active experts, so this returns the sample with the median
    number among several.
    """
    generator = torch.Generator().manual_seed(0)
    popularity = (torch.randperm(model.experts, generator=generator) + 1.0) ** -skew
    samples = [
        popularity.expand(tokens, -1).multinomial(model.top_k, generator=generator)
        for _ in range(15 if tokens < model.experts else 1)
    ]
    return sorted(samples, key=lambda ids: len(ids.unique()))[len(samples) // 2].int()


class MoeCase(Case):
    """The inputs are the arguments of `moe`."""

    def __init__(self, model: Model, tokens: int, format: str, skew: float = 0) -> None:
        self.model, self.tokens, self.format = model, tokens, format
        self.name = f"{model.name}, {format}, {tokens} tokens" + ", skewed" * (skew > 0)
        self.ids = sample_typical_routing(model, tokens, skew)
        weights_per_expert = 3 * model.hidden * model.intermediate
        self.flop_count = 2 * tokens * model.top_k * weights_per_expert
        self.bytes_written = 2 * tokens * model.hidden
        self.bytes_read = len(self.ids.unique()) * weights_per_expert
        if format == "fp8_block":
            self.operand_dtype = torch.float8_e4m3fn
        else:
            self.bytes_read = self.bytes_read * 9 // 16
        self.bytes_read += self.bytes_written

    def make_inputs(self, device: torch.device) -> Inputs:
        x = torch.randn(self.tokens, self.model.hidden, dtype=torch.bfloat16, device=device)
        weights = torch.randn(self.ids.shape, device=device).softmax(-1)
        return (
            x,
            *make_random_experts(self.model, self.format, device),
            self.ids.to(device),
            weights,
        )

    def bind(self, inputs: Inputs, out: Any = None) -> Callable[[], Any]:
        return partial(moe, *inputs, out=out)

    def run(self, inputs: Inputs, out: Any = None) -> Tensor:
        return moe(*inputs, out=out)

    def compute_expected(self, inputs: Inputs) -> moe_reference.Expected:
        return moe_reference.compute_moe(*inputs)

    def check(self, result: Tensor, expected: moe_reference.Expected) -> None:
        moe_reference.check(result, expected)

    def compute_error(self, result: Tensor, expected: moe_reference.Expected) -> float:
        return reference.compute_relative_error(result, expected.values)

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        baselines: dict[str, Baseline] = {"PyTorch bf16": _make_bf16_baseline}
        is_supported = self.format == "fp8_block" and self.model in (QWEN3, DEEPSEEK)
        if is_supported and device.type == "cuda" and importlib.util.find_spec("deep_gemm"):
            baselines["DeepGEMM, products only"] = _make_deep_gemm_baseline
        return baselines


class SustainedCase(MoeCase):
    is_sustained = True

    def __init__(self, *size: Any) -> None:
        super().__init__(*size)
        self.name += ", steady"

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        return {}


def _sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the expanded row indices sorted by expert, and the end offset of each expert."""
    sorted_ids, expanded_rows = ids.flatten().sort()
    all_experts = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return expanded_rows, torch.searchsorted(sorted_ids, all_experts, right=True, out_int32=True)


def _combine(results: Tensor, expanded_rows: Tensor, weights: Tensor) -> Tensor:
    unsorted = torch.empty_like(results).index_copy_(0, expanded_rows, results)
    return (weights[:, None].to(results.dtype) @ unsorted.view(*weights.shape, -1))[:, 0]


def run_bf16_moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Computes the MoE layer in eager PyTorch, without host synchronization."""
    expanded_rows, offsets = _sort_by_expert(ids, len(down))
    gate, up = F.grouped_mm(x[expanded_rows // ids.shape[1]], gate_up.mT, offs=offsets).chunk(2, -1)
    return _combine(F.grouped_mm(F.silu(gate) * up, down.mT, offs=offsets), expanded_rows, weights)


def _make_bf16_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    x, gate_up, down, *routing = inputs
    experts = (weight.dequantize(torch.bfloat16) for weight in (gate_up, down))
    return partial(run_bf16_moe, x, *experts, *routing)


def _make_deep_gemm_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    """Returns a lower bound on the time of any MoE layer built on DeepGEMM. Only its two GEMMs are
    timed, in its prefix-sum layout. The other steps run once during setup, with the same GEMMs."""
    deep_gemm = importlib.import_module("deep_gemm")
    x, gate_up, down, ids, weights = inputs
    expanded_rows, offsets = _sort_by_expert(ids, down.shape[0])
    counts = offsets.diff(prepend=offsets.new_zeros(1))
    padded = -(-counts // BLOCK) * BLOCK
    ends = (padded.cumsum(0) - padded + counts).int()
    padded_rows = torch.arange(len(expanded_rows), device=x.device) + (
        ends - offsets
    ).repeat_interleave(counts)

    def prepare_gemm(rows: Tensor, weight: QuantizedWeight) -> tuple[Callable[[], None], Tensor]:
        quantized = quantize(rows, "fp8_block")
        a = (quantized.codes, deep_gemm.get_mn_major_tma_aligned_tensor(quantized.scales))
        out = rows.new_zeros(len(rows), weight.shape[1])
        operands = (a, (weight.codes, weight.scales), out, ends)
        run_gemm = partial(
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *operands, use_psum_layout=True
        )
        run_gemm()
        return run_gemm, out

    rows = x.new_zeros(int(padded.sum()), x.shape[1])
    rows[padded_rows] = x[expanded_rows // ids.shape[1]]
    run_gate_up, gate_up_output = prepare_gemm(rows, gate_up)
    run_down, results = prepare_gemm(gated_activation(gate_up_output), down)
    combined = _combine(results[padded_rows], expanded_rows, weights)

    def call() -> Tensor:
        run_gate_up()
        run_down()
        return combined

    return call


def cases(suite: str, device: torch.device) -> list[Case]:
    formats = ("fp8_block", "nvfp4")
    small_cases: list[Case] = [MoeCase(Model("Small", 6, 256, 192, 2), 37, f) for f in formats]
    if device.type == "cpu":
        return small_cases
    if suite == "verify":
        model = Model("Middling", 40, 1152, 384, 6)
        return small_cases + [MoeCase(model, t, f, skew=1) for f in formats for t in (2, 100, 3000)]
    if suite == "main":
        return [
            MoeCase(model, tokens, format)
            for format in formats
            for model in (QWEN3, DEEPSEEK)
            for tokens in (1, 16, 128, 1024, 8192)
        ]
    return [
        *(
            MoeCase(model, t, f)
            for f in formats
            for model in EXTENDED_MODELS
            for t in (4, 300, 4000)
        ),
        *(MoeCase(QWEN3, tokens, f, skew=1) for f in formats for tokens in (128, 4000)),
        *(
            SustainedCase(m, tokens, "fp8_block")
            for m in (QWEN3, DEEPSEEK)
            for tokens in (8192, 81920)
        ),
    ]
