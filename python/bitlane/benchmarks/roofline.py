"""The GPU's peak bandwidth and FLOP/s, measured in the same run as the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from ..testing.case import Case
from . import timing

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float32: "TF32", torch.float8_e4m3fn: "FP8"}


@dataclass(frozen=True)
class Roofline:
    """Peak rates, in bytes or floating-point operations per microsecond."""

    read_bytes: float
    copy_bytes: float
    flop_rates: dict[torch.dtype, float]

    def get_min_time(self, case: Case) -> float:
        """Returns the roofline time of `case` in microseconds, excluding launch overhead."""
        total_bytes = case.bytes_read + case.bytes_written
        if not case.flop_count:
            return total_bytes / self.copy_bytes
        # A GPU without FP8 instructions multiplies those operands in 16 bits.
        rate = self.flop_rates.get(case.operand_dtype, self.flop_rates[torch.bfloat16])
        return max(total_bytes / self.read_bytes, case.flop_count / rate)

    def __str__(self) -> str:
        parts = [f"read {self.read_bytes / 1e6:.2f} TB/s", f"copy {self.copy_bytes / 1e6:.2f} TB/s"]
        for dtype, rate in self.flop_rates.items():
            parts.append(f"{_DTYPE_NAMES[dtype]} {rate / 1e6:.0f} TFLOP/s")
        return ", ".join(parts)


@contextmanager
def allow_tf32() -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


def _measure_flop_rate(dtype: torch.dtype, device: torch.device) -> float:
    """Returns cuBLAS's FLOPs per microsecond on a large GEMM. FP8 uses per-tensor scales and fast
    accumulation."""
    size = 8192
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    one = torch.ones((), device=device)

    def run_gemm() -> torch.Tensor:
        if dtype is not torch.float8_e4m3fn:
            with allow_tf32():
                return torch.mm(a, b.T)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    return 2 * size**3 / timing.measure([timing.Replay([run_gemm] * 2, device)], device)[0]


@cache
def measure_roofline(device: torch.device) -> Roofline:
    has_fp8 = torch.cuda.get_device_capability(device) >= (8, 9)
    dtypes = [dtype for dtype in _DTYPE_NAMES if has_fp8 or dtype is not torch.float8_e4m3fn]
    return Roofline(
        *timing.measure_bandwidths(), {dtype: _measure_flop_rate(dtype, device) for dtype in dtypes}
    )
