"""Cases for the dense GEMM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...benchmarks import roofline
from ...ops.dense_gemm import dense_gemm
from ...ops.producers import activation
from .. import producer_reference, reference
from ..case import Baseline, Case, Inputs

_DTYPE_NAMES = {torch.float32: "TF32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def check(result: Tensor, expected: Tensor, magnitude: Tensor) -> None:
    accumulation_error = (
        reference.TF32_ACCUMULATION_ERROR
        if result.dtype is torch.float32
        else reference.FP16_ACCUMULATION_ERROR
    )
    reference.check_gemm(result, expected, magnitude, accumulation_error)


class DenseCase(Case):
    """The inputs are `a` and `b`."""

    def __init__(self, dtype: torch.dtype, m: int, n: int, k: int) -> None:
        self.dtype, self.m, self.n, self.k = dtype, m, n, k
        self.name = f"{_DTYPE_NAMES[dtype]}, M {m}, N {n}, K {k}"
        self.flop_count = 2 * m * n * k
        self.operand_dtype = torch.float32 if dtype is torch.float32 else torch.bfloat16
        self.bytes_read, self.bytes_written = (m + n) * k * dtype.itemsize, m * n * dtype.itemsize

    def make_inputs(self, device: torch.device) -> Inputs:
        a, b = (torch.randn(rows, self.k, device=device) for rows in (self.m, self.n))
        return a.to(self.dtype), b.div_(self.k**0.5).to(self.dtype)

    def run(self, inputs: Inputs, out: Any = None) -> Any:
        return dense_gemm(*inputs, out=out)

    def compute_expected(self, inputs: Inputs) -> Any:
        a, b = (operand.double() for operand in inputs)
        return a @ b.T, a.abs() @ b.abs().T

    def check(self, result: Any, expected: Any) -> None:
        check(result, *expected)

    def compute_error(self, result: Any, expected: Any) -> float:
        return reference.compute_relative_error(result, expected[0])

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def run_gemm(a: Tensor, b: Tensor) -> Tensor:
            with roofline.allow_tf32():
                return F.linear(a, b)

        name = "cuBLAS" if device.type == "cuda" else "PyTorch"
        return {name: lambda inputs: partial(run_gemm, *inputs)}


class FusedCase(DenseCase):
    """A GEMM with a bias, SiLU and a quantized output. The operands are small integers times a
    power of two, so that accumulation is exact and the producers' error bounds apply."""

    def __init__(self, to: str, m: int, n: int, k: int) -> None:
        super().__init__(torch.float16, m, n, k)
        self.name += f", SiLU to {to}"
        self.options: dict[str, Any] = {
            "to": to,
            "global_scale": None if to == "fp8_block" else 2**-5,
        }
        self.bytes_written = m * n * (9 if to == "nvfp4" else 16) // 16

    def make_inputs(self, device: torch.device) -> Inputs:
        a, b = (torch.randint(-15, 16, (rows, self.k), device=device) for rows in (self.m, self.n))
        return (a / 8).half(), (b / 512).half(), torch.randn(self.n, device=device).half()

    def run(self, inputs: Inputs, out: Any = None) -> Any:
        a, b, bias = inputs
        return dense_gemm(a, b, bias=bias, activation="silu", out=out, **self.options)

    def compute_expected(self, inputs: Inputs) -> Tensor:
        return F.silu(F.linear(*(operand.double() for operand in inputs)))

    def check(self, result: Any, expected: Tensor) -> None:
        producer_reference.check(result, expected)

    def compute_error(self, result: Any, expected: Tensor) -> float:
        return reference.compute_relative_error(producer_reference.decode(result), expected)

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def bind_unfused(inputs: Inputs) -> Callable[[], Any]:
            a, b, bias = inputs
            return lambda: activation(dense_gemm(a, b, bias=bias), "silu", **self.options)

        return {"Two launches": bind_unfused}


def cases(suite: str, device: torch.device) -> list[Case]:
    small_cases: list[Case] = [DenseCase(dtype, 150, 136, 200) for dtype in _DTYPE_NAMES]
    small_cases.append(FusedCase("nvfp4", 70, 144, 96))
    if device.type == "cpu":
        return small_cases
    if suite == "verify":
        return small_cases + [
            DenseCase(d, *size)
            for d in _DTYPE_NAMES
            for size in ((3, 264, 5000), (1500, 2320, 1048))
        ]
    if suite == "main":
        return [
            DenseCase(torch.float32, 5120, 4096, 4096),
            DenseCase(torch.bfloat16, 4096, 4096, 4096),
            *(DenseCase(torch.float16, size, size, size) for size in (1024, 4096, 8192)),
            *(
                FusedCase(to, *size)
                for to in ("nvfp4", "fp8_block")
                for size in ((512, 4096, 1024), (8192, 4096, 1024))
            ),
        ]
    sizes = [
        (16, 4096, 4096),
        (128, 512, 16384),
        (300, 3072, 1152),
        (50000, 256, 256),
        (3000, 5120, 5120),
    ]
    return [DenseCase(torch.bfloat16, *size) for size in sizes]
