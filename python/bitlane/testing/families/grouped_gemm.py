"""Cases for the grouped blockwise FP8 GEMM."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...gemm import group_gemm_fp8_nt_groupwise_contiguous
from ...ops.linear import grouped_linear
from ...quantized_tensor import QuantizedTensor
from ...quantized_weight import QuantizedWeight
from .. import reference
from ..case import Baseline, Case, Inputs
from ..reference import BLOCK
from ._gemm_case import GemmCase, make_bf16_gemm

# Group count, rows per group, N, K.
MAIN_SHAPES = [
    (4, 8192, 4096, 7168),
    (8, 4096, 7168, 2048),
    (32, 256, 4096, 7168),
    (32, 128, 4096, 7168),
    (32, 128, 7168, 2048),
    (16, 512, 3072, 4096),
    (16, 512, 4096, 1536),
    (128, 128, 1536, 2048),
    (128, 256, 2048, 768),
    (256, 128, 512, 7168),
    (256, 128, 7168, 256),
    (1, 16, 4096, 7168),
    (1, 128, 7168, 2048),
    (4, 128, 512, 512),
]
# The shapes of other models, with rows assigned to groups at random.
EXTENDED_SHAPES = [
    (8, 1024, 14336, 4096),
    (32, 300, 2880, 2880),
    (64, 96, 2816, 2048),
    (160, 24, 3072, 5120),
    (64, 4, 2048, 1408),
    (32, 8, 4096, 7168),
    (1, 16, 28672, 8192),
    (1, 1, 6144, 4096),
    (1, 48, 5120, 13824),
    (1, 400, 3584, 3584),
    (1, 3000, 5120, 5120),
]


def make_random_operands(
    groups: int, rows: int, n: int, k: int, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `a`, `a_scale`, `b` and `b_scale`. The codes are normally distributed, and the scales
    vary enough that a scale indexing error changes the result."""

    def make_codes(*shape: int) -> Tensor:
        values = torch.randn(shape, device=device, dtype=torch.bfloat16)
        return values.mul_(128).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def make_scales(*shape: int) -> Tensor:
        return (torch.rand(shape, device=device) + 0.5) / 128

    n_blocks, k_blocks = -(-n // BLOCK), -(-k // BLOCK)
    b_scale = make_scales(groups, n_blocks, k_blocks) / k**0.5
    return make_codes(rows, k), make_scales(rows, k_blocks), make_codes(groups, n, k), b_scale


class GroupedCase(GemmCase):
    """The inputs are `a`, `a_scale`, `b`, `b_scale`, sorted group indices and group offsets."""

    operand_dtype = torch.float8_e4m3fn
    accumulation_error = reference.FP8_ACCUMULATION_ERROR

    def __init__(
        self, groups: int, rows_per_group: int, n: int, k: int, ragged: bool = False
    ) -> None:
        super().__init__(groups, rows_per_group, n, k, ragged)
        self.bytes_read = (self.rows + groups * n) * k + self.rows * (k // BLOCK) * 4

    def make_inputs(self, device: torch.device) -> Inputs:
        operands = make_random_operands(self.groups, self.rows, self.n, self.k, device)
        return (*operands, *self.make_groups(device))

    def run(self, inputs: Inputs, out: Any = None) -> Tensor:
        a, a_scale, b, b_scale, indices, _ = inputs
        return group_gemm_fp8_nt_groupwise_contiguous(a, b, a_scale, b_scale, indices, out=out)

    def compute_expected(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return reference.compute_grouped_gemm(*inputs[:5])

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        has_deep_gemm = device.type == "cuda" and importlib.util.find_spec("deep_gemm")
        return {
            **({"DeepGEMM": _make_deep_gemm_baseline} if has_deep_gemm else {}),
            "PyTorch bf16": _make_bf16_baseline,
        }


class RaggedCase(GroupedCase):
    """Calls `grouped_linear` with groups of random sizes."""

    def __init__(self, groups: int, rows_per_group: int, n: int, k: int) -> None:
        super().__init__(groups, rows_per_group, n, k, ragged=True)

    def run(self, inputs: Inputs, out: Any = None) -> Any:
        a, a_scale, b, b_scale, _, offsets = inputs
        x, weight = (
            QuantizedTensor(a, a_scale, "fp8_block"),
            QuantizedWeight(b, b_scale, "fp8_block"),
        )
        return grouped_linear(x, weight, offsets, out=out)

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        return {"PyTorch bf16": _make_bf16_baseline}


def _make_deep_gemm_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    """Returns DeepGEMM's contiguous grouped GEMM, bound to the same arguments as bitlane's."""
    grouped_gemm = importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
    a, a_scale, b, b_scale, indices, _ = inputs
    out: Tensor = a.new_empty((len(a), b.shape[1]), dtype=torch.bfloat16)

    def call() -> Tensor:
        grouped_gemm((a, a_scale), (b, b_scale), out, indices)
        return out

    return call


def _make_bf16_baseline(inputs: Inputs) -> Callable[[], Tensor]:
    a, a_scale, b, b_scale, _, offsets = inputs
    x = QuantizedTensor(a, a_scale, "fp8_block").dequantize(torch.bfloat16)
    w = QuantizedWeight(b, b_scale, "fp8_block").dequantize(torch.bfloat16)
    return make_bf16_gemm(x, w, offsets)


def cases(suite: str, device: torch.device) -> list[Case]:
    small_cases: list[Case] = [GroupedCase(3, 128, 384, 512), RaggedCase(5, 37, 208, 464)]
    if device.type == "cpu":
        return small_cases
    if suite == "verify":
        return [
            *small_cases,
            GroupedCase(1, 5, 1024, 7168),
            GroupedCase(6, 640, 2432, 1152),
            GroupedCase(40, 50, 1280, 384),
            RaggedCase(70, 150, 1552, 1040),
        ]
    if suite == "main":
        return [GroupedCase(*shape) for shape in MAIN_SHAPES]
    return [RaggedCase(*shape) for shape in EXTENDED_SHAPES]
