"""The random shapes, values and memory layouts of one stress case."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import _ops
from ..._weight_storage import has_ambiguous_scales
from ...quantized_tensor import FOUR_BIT, QuantizedTensor
from ...quantized_weight import QuantizedWeight
from ..producer_reference import FP8
from .guards import Guards

Value = TypeVar("Value")
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
ACTIVATIONS = tuple(_ops.ACTIVATIONS)
FORMATS = ("nvfp4", "e0m3", "fp8", "fp8_block")


class RandomCaseGenerator:
    """Samples the arguments of one case.

    Without `guards`, each tensor is a separate allocation, as a sanitizer requires. Few random
    calls meet the constraints of the CUTLASS variants, so some cases set `targets_cutlass` to meet
    them.
    """

    def __init__(self, seed: str, device: torch.device, guards: Guards | None) -> None:
        self._random, self.device, self._guards = random.Random(seed), device, guards
        self.targets_cutlass = self.bernoulli(0.25)
        torch.manual_seed(self._random.getrandbits(63))

    def choice(self, options: Sequence[Value]) -> Value:
        return self._random.choice(options)

    def bernoulli(self, probability: float = 0.5) -> bool:
        return self._random.random() < probability

    def sample_size(self, max_size: int, alignment: int = 1) -> int:
        """Returns a log-uniform multiple of `alignment` up to `max_size`, often at or next to a
        tile boundary."""
        max_size = max(max_size // (1 if self.device.type == "cuda" else 8), alignment)
        size = alignment * int((max_size // alignment + 1) ** self._random.random())
        if size > 48 and self.bernoulli(0.4):
            size = (round(size / 64) * 64 // alignment + self.choice((-1, 0, 1))) * alignment
        return min(max(size, alignment), max_size // alignment * alignment)

    def sample_normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, device=self.device).to(dtype)

    def sample_integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high + 1, shape, device=self.device).to(dtype)

    # Sums of small integers times powers of two are exact in any order, so a GEMM of such values
    # must meet the error bound of a single rounding.

    def sample_small_integers(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.sample_integers(-3, 3, *shape, dtype=dtype)

    def sample_powers_of_two(self, *shape: int) -> Tensor:
        return self.sample_integers(-2, 0, *shape, dtype=torch.float32).exp2()

    def _sample_layout(self, like: Tensor, alignment: int, dense: bool) -> tuple[list[int], int]:
        """Returns strides with a random gap after each row, and an offset in bytes."""
        strides = [1]
        if self.targets_cutlass:
            dense, alignment = dense or alignment == 4, 16 if alignment == 8 else alignment
        gap = 0 if dense else self.choice((0, 0, 1, 3)) * alignment // like.itemsize
        for size in reversed(like.shape[1:]):
            strides.insert(0, strides[0] * size + gap * (len(strides) == 1))
        return strides[: like.dim()], self.choice((0, 1, 5)) * alignment

    def make_input(self, values: Tensor, alignment: int = 16, dense: bool = False) -> Tensor:
        layout = self._sample_layout(values, alignment, dense)
        return self._guards.copy_input(values, *layout) if self._guards else values.clone()

    def make_output(self, like: Tensor, alignment: int = 16, dense: bool = False) -> Tensor:
        layout = self._sample_layout(like, alignment, dense)
        return (
            self._guards.allocate_output(like, *layout) if self._guards else torch.empty_like(like)
        )

    def allocate(self, x: Any, allocator: Callable[..., Tensor], dense: bool = False) -> Any:
        """Applies `allocator`, which is `make_input` or `make_output`, to `x`, or to each component
        of a quantized `x`."""
        if isinstance(x, Tensor):
            return allocator(x, dense=dense)
        alignment = {"swizzled": 16, "linear": 1, None: 4}[x.layout]
        return replace(
            x,
            codes=allocator(x.codes, 8 if x.format in FOUR_BIT else 16, dense),
            scales=None if x.scales is None else allocator(x.scales, alignment, dense),
            global_scale=None if x.global_scale is None else allocator(x.global_scale, 4),
        )

    def call(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Value:
        with self._guards or nullcontext():
            return function(*arguments, **options)

    def sample_output_options(
        self, shape: Sequence[int], dtype: torch.dtype, formats: Sequence[str | None]
    ) -> dict[str, Any]:
        """Returns random keyword arguments that select the output format and buffer."""
        to = self.choice(formats)
        options: dict[str, Any] = {"to": to}
        if to not in (None, "fp8_block"):
            calibrated = self.make_input(self.sample_powers_of_two(1) / 10, 4)
            options["global_scale"] = self.choice((1, 0.03, "dynamic", calibrated))
        if to in FOUR_BIT:
            options |= {
                "layout": self.choice(("swizzled", "linear")),
                "rotate": self.bernoulli(0.3),
            }
        if self.bernoulli():
            out: Tensor | QuantizedTensor = torch.empty(shape, dtype=dtype, device=self.device)
            if to is not None:
                layout, rotate = options.get("layout"), options.get("rotate", False)
                out = QuantizedTensor.empty(shape, to, self.device, layout, rotate)
            options["out"] = self.allocate(out, self.make_output)
        return options

    def sample_activations(
        self, shape: Sequence[int], format: str, rotated: bool = False
    ) -> QuantizedTensor:
        """Returns unguarded quantized activations. Their scale padding also has random values."""
        layouts = ["swizzled"] if self.targets_cutlass else ["swizzled", "linear"]
        layout = self.choice(layouts) if format in FOUR_BIT else None
        x = QuantizedTensor.empty(shape, format, self.device, layout, rotated)
        if format in FOUR_BIT:
            x.codes = self.sample_integers(0, 255, *x.codes.shape, dtype=torch.uint8)
        else:
            x.codes = self.sample_small_integers(*shape, dtype=FP8)
        if x.scales is not None:
            x.scales = self.sample_powers_of_two(*x.scales.shape).to(
                FP8 if layout else torch.float32
            )
        if x.global_scale is not None:
            x.global_scale = (
                self.sample_powers_of_two(1) if format == "fp8" or self.bernoulli() else None
            )
        return x

    def sample_weight(
        self, shape: Sequence[int], format: str, gated: bool = False, rotated: bool = False
    ) -> QuantizedWeight:
        """Returns a random weight, scaled so that the GEMM outputs have a magnitude of about 1."""
        *groups, n, k = shape
        part_count, normalizer = 1 + gated, 2.0 ** -round(math.log2(k) / 2)
        if format == "fp8_block":
            scales = (
                self.sample_powers_of_two(
                    *groups, part_count * -(-n // part_count // 128), -(-k // 128)
                )
                * normalizer
            )
            codes = self.make_input(self.sample_small_integers(*shape, dtype=FP8))
            scales = self.make_input(scales, 4)
            if has_ambiguous_scales(n, format, gated):
                scales = scales.unflatten(-2, (2, -1))
            return QuantizedWeight(codes, scales, format, gated)
        codes = self.make_input(
            self.sample_integers(0, 255, *groups, n, k // 2, dtype=torch.uint8), 8
        )
        scales = self.make_input(self.sample_powers_of_two(*groups, n, k // 16).to(FP8), 1)
        global_scales = self.make_input(
            self.sample_powers_of_two(*groups, part_count) * normalizer, 4, dense=True
        )
        return self.call(
            QuantizedWeight,
            codes,
            scales,
            format,
            gated,
            global_scale=global_scales,
            rotated=rotated,
        )
