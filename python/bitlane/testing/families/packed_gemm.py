"""Cases for the mixed-input GEMM, which has 4-bit weights."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.linear import linear
from ...ops.producers import quantize
from ...ops.quantize_weight import quantize_weight
from ...quantized_tensor import QuantizedTensor
from .. import producer_reference, reference
from ..case import Baseline, Case, Inputs
from ._gemm_case import GemmCase, make_bf16_gemm

WEIGHT_SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]  # N, K
# Group count, rows per group, N, K.
MAIN_SHAPES = [
    *((1, rows, n, k) for n, k in WEIGHT_SHAPES for rows in (1, 16, 64, 256, 1024, 4096)),
    *((128, rows, 1536, 2048) for rows in (1, 8, 128)),
    *((32, rows, 4096, 7168) for rows in (1, 8, 128)),
]
# Intermediate values of M, and the shapes of other models, with rows assigned to groups at random.
EXTENDED_SHAPES = [
    *((1, rows, 14336, 4096) for rows in (24, 33, 65, 100, 129, 200, 400, 700)),
    (1, 1, 1024, 7168),
    (1, 4, 6144, 4096),
    (1, 8, 5120, 13824),
    (1, 48, 18944, 3584),
    (1, 400, 3584, 3584),
    (1, 3000, 5120, 5120),
    (64, 4, 2048, 1408),
    (160, 24, 3072, 5120),
    (32, 300, 2880, 2880),
]


class W4A16Case(GemmCase):
    """W4A16. The inputs are bf16 activations, the weight, sorted group indices and offsets."""

    accumulation_error = reference.FP16_ACCUMULATION_ERROR

    def __init__(
        self,
        groups: int,
        rows_per_group: int,
        n: int,
        k: int,
        ragged: bool = False,
        format: str = "nvfp4",
    ) -> None:
        super().__init__(groups, rows_per_group, n, k, ragged)
        self.format = format
        self.name += "" if format == "nvfp4" else f", {format}"
        self.bytes_read = 2 * self.rows * k + groups * n * k * 9 // 16

    def make_activations(self, device: torch.device) -> Tensor | QuantizedTensor:
        return torch.randn(self.rows, self.k, dtype=torch.bfloat16, device=device)

    def make_inputs(self, device: torch.device) -> Inputs:
        w = torch.randn(self.groups, self.n, self.k, dtype=torch.bfloat16, device=device)
        weight = quantize_weight(w.div_(self.k**0.5).squeeze(0), self.format)
        return (self.make_activations(device), weight, *self.make_groups(device))

    def bind(self, inputs: Inputs, out: Any = None) -> Callable[[], Any]:
        x, weight, _, offsets = inputs
        return partial(linear, x, weight, offsets=offsets if self.groups > 1 else None, out=out)

    def run(self, inputs: Inputs, out: Any = None) -> Any:
        return self.bind(inputs, out)()

    def compute_expected(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return producer_reference.compute_exact_gemm(*inputs[:3])

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        has_humming = device.type == "cuda" and importlib.util.find_spec("humming")
        return {
            **({"Humming": _make_humming_baseline} if has_humming else {}),
            "PyTorch bf16": _make_bf16_baseline,
        }


class ExtendedCase(W4A16Case):
    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        return {"PyTorch bf16": _make_bf16_baseline}


class W4A4Case(W4A16Case):
    """W4A4. A producer quantizes the activations."""

    def __init__(self, *size: Any, **options: Any) -> None:
        super().__init__(*size, **options)
        self.name += ", packed rows"
        self.bytes_read = (self.rows + self.groups * self.n) * self.k * 9 // 16

    def make_activations(self, device: torch.device) -> QuantizedTensor:
        return quantize(torch.randn(self.rows, self.k, device=device), self.format)

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def bind_16_bit(inputs: Inputs) -> Callable[[], Any]:
            dequantized = (inputs[0].dequantize(torch.bfloat16), *inputs[1:])
            return self.bind(dequantized, self.run(dequantized))

        return {"16-bit rows": bind_16_bit}


def _make_humming_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    """Returns Humming's GEMM, with the configuration that its own heuristic selects."""
    x, weight, _, offsets = inputs
    *groups, n, k = weight.shape
    layer = importlib.import_module("humming.layer").HummingLayer(
        n,
        k,
        {"quant_method": "modelopt", "quant_algo": "nvfp4"},
        num_experts=groups[0] if groups else None,
        torch_dtype=x.dtype,
    )
    layer.to(x.device).load_from_tensors(
        {**weight.state_dict(), "weight_scale_2": weight.global_scale.view(-1)}
    )
    layer.transform()
    options = {
        "expert_layout": F.pad(offsets, (1, 0)).long(),
        "compute_config": '{"gemm_type": "grouped_contiguous"}',
    }
    return partial(layer, x, x.new_empty(len(x), n), **options if groups else {})


def _make_bf16_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    x, weight, _, offsets = inputs
    return make_bf16_gemm(
        x, weight.dequantize(torch.bfloat16).view(-1, *weight.shape[-2:]), offsets
    )


def cases(suite: str, device: torch.device) -> list[Case]:
    small_cases: list[Case] = [
        W4A16Case(1, 40, 264, 464),
        W4A4Case(5, 13, 136, 336, ragged=True, format="e0m3"),
    ]
    if device.type == "cpu":
        return small_cases
    if suite == "verify":
        return [
            *small_cases,
            W4A16Case(1, 5, 1024, 7168),
            W4A4Case(1, 700, 2440, 1168),
            W4A4Case(1, 1500, 4104, 3136),
            W4A16Case(70, 90, 1552, 1040, ragged=True),
        ]
    if suite == "main":
        return [W4A16Case(*shape) for shape in MAIN_SHAPES]
    return [
        *(ExtendedCase(*shape, ragged=True) for shape in EXTENDED_SHAPES),
        *(W4A4Case(*shape) for shape in MAIN_SHAPES),
    ]
