"""The base class of the grouped GEMM cases."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..case import Case


class GemmCase(Case):
    """A grouped GEMM with weights of shape `(G, N, K)`. The groups have equal sizes, or with
    `ragged` the rows are assigned to them at random."""

    accumulation_error: float

    def __init__(
        self, groups: int, rows_per_group: int, n: int, k: int, ragged: bool = False
    ) -> None:
        self.groups, self.rows, self.n, self.k = groups, groups * rows_per_group, n, k
        self.ragged = ragged and groups > 1
        self.name = f"{groups} x {rows_per_group}, N {n}, K {k}" + ", ragged" * self.ragged
        self.flop_count = 2 * self.rows * n * k
        self.bytes_written = self.rows * n * 2

    def make_groups(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the sorted group index of each row, and the end offset of each group."""
        indices = torch.arange(self.rows, device=device) // (self.rows // self.groups)
        if self.ragged:
            indices = torch.randint_like(indices, self.groups).sort().values
        return indices.int(), indices.bincount(minlength=self.groups).cumsum(0).int()

    def check(self, result: Tensor, expected: tuple[Tensor, Tensor]) -> None:
        reference.check_gemm(result, *expected, self.accumulation_error)

    def compute_error(self, result: Tensor, expected: tuple[Tensor, Tensor]) -> float:
        return reference.compute_relative_error(result, expected[0])


def make_bf16_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Callable[[], Tensor]:
    """Returns the PyTorch baseline for weights `w` of shape `(G, N, K)`."""
    if len(w) == 1:
        return lambda: F.linear(x, w[0])
    return lambda: F.grouped_mm(x, w.mT, offs=offsets)
