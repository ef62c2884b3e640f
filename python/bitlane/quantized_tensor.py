"""Quantized activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import _ops
from .errors import ArgumentError

# Activations as operator arguments: data, scales, global scale and encoding.
TensorParts = tuple[Tensor, Tensor | None, Tensor | None, int]

_E4M3 = torch.float8_e4m3fn
FOUR_BIT = ("nvfp4", "e0m3")
_ENCODINGS = {
    (format, layout, rotated): code + (_ops.LAYOUTS[layout] if layout else 0) + rotated
    for format, code in _ops.FORMATS.items()
    for layout in (_ops.LAYOUTS if format in FOUR_BIT else [None])
    for rotated in (False, True)
}


def get_swizzled_size(rows: int, width: int) -> int:
    """Returns the size in bytes of the swizzled scales of a 4-bit `(rows, width)` tensor. Each tile
    of 128 rows by 64 elements takes 512 bytes."""
    return (rows + 127) // 128 * ((width + 63) // 64) * 512


@dataclass(eq=False, slots=True)
class QuantizedTensor:
    """Quantized activations `(..., D)`. An element's value is code * block scale * `global_scale`.

    The constructor wraps existing tensors, such as `QuantizedTensor(packed, sfa, "nvfp4")`.

    | `format` | `codes` | `scales` | `global_scale` |
    |---|---|---|---|
    | `"fp8_block"` | float8_e4m3fn `(..., D)` | float32 `(..., ceil(D / 128))` | None |
    | `"fp8"` | float8_e4m3fn `(..., D)` | None | One float32 |
    | `"nvfp4"`, `"e0m3"` | uint8 `(..., D / 2)` | E4M3 bytes | One float32, or None for 1 |

    The `layout` of 4-bit scales is `"swizzled"` (contiguous, of any shape, and the default for
    one-dimensional `scales`) or `"linear"` (row-major, `(..., D / 16)`). If `rotated`, each block
    holds the Hadamard transform of its values.
    """

    codes: Tensor
    scales: Tensor | None
    format: str
    global_scale: Tensor | None = None
    layout: str | None = None
    rotated: bool = False

    def __post_init__(self) -> None:
        if self.layout is None and self.format in FOUR_BIT:
            is_linear = self.scales is not None and self.scales.dim() > 1
            self.layout = "linear" if is_linear else "swizzled"

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        format: str,
        device: torch.device | str,
        layout: str | None = None,
        rotated: bool = False,
    ) -> "QuantizedTensor":
        """Returns an uninitialized tensor, to pass as `out`."""
        return allocate_like(torch.empty(0, device=device), shape, format, layout, rotated)

    @property
    def shape(self) -> torch.Size:
        shape = self.codes.shape
        if self.format in FOUR_BIT and shape:
            return torch.Size((*shape[:-1], 2 * shape[-1]))
        return shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def parts(self) -> TensorParts:
        encoding = _ENCODINGS.get((self.format, self.layout, self.rotated))
        if encoding is None:
            _ops.get_option("format", self.format, _ops.FORMATS)
            allowed = list(_ops.LAYOUTS) if self.format in FOUR_BIT else [None]
            raise ArgumentError(f"layout must be one of {allowed}, got {self.layout!r}")
        return self.codes, self.scales, self.global_scale, encoding

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        scales, global_scale = (
            None if part is None else part.to(device) for part in (self.scales, self.global_scale)
        )
        return replace(self, codes=self.codes.to(device), scales=scales, global_scale=global_scale)

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
    ) -> Tensor:
        """Returns the dequantized values, with any rotation undone. `dtype` is float32, float16 or
        bfloat16, and is ignored if `out` is given."""
        if out is None:
            out = self.codes.new_empty(self.shape, dtype=dtype)
        _ops.dequantize(*self.parts(), out)
        return out


def allocate_like(
    like: Tensor,
    shape: Sequence[int],
    format: str,
    layout: str | None = None,
    rotated: bool = False,
    has_global_scale: bool = True,
) -> QuantizedTensor:
    """Allocates an uninitialized `QuantizedTensor` on the device of `like`."""
    # Accept a 0-dimensional shape here, so that C++ rejects it and names the argument.
    *leading_shape, width = shape or (0,)
    # Sizes are passed as separate arguments, which PyTorch parses faster than a sequence.
    new_empty = like.new_empty
    if format == "fp8_block":
        scales = new_empty(*leading_shape, (width + 127) // 128, dtype=torch.float32)
        return QuantizedTensor(
            new_empty(*leading_shape, width, dtype=_E4M3), scales, format, None, layout, rotated
        )
    scale = new_empty(1, dtype=torch.float32) if has_global_scale or format == "fp8" else None
    if format not in FOUR_BIT:
        return QuantizedTensor(
            new_empty(*leading_shape, width, dtype=_E4M3), None, format, scale, layout, rotated
        )
    if layout == "linear":
        scales = new_empty(*leading_shape, width // 16, dtype=torch.uint8)
    else:
        scales = new_empty(get_swizzled_size(math.prod(leading_shape), width), dtype=torch.uint8)
    codes = new_empty(*leading_shape, width // 2, dtype=torch.uint8)
    return QuantizedTensor(codes, scales, format, scale, layout or "swizzled", rotated)


def flatten_tensor(x: Tensor | QuantizedTensor) -> TensorParts:
    return x.parts() if isinstance(x, QuantizedTensor) else (x, None, None, _ops.UNQUANTIZED)
