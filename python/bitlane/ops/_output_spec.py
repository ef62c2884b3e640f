"""Builds an operator's output from the keyword arguments that all producers share."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import QuantizedTensor, allocate_like

GlobalScale = Tensor | float | Literal["dynamic"] | None
# A QuantizedTensor if a format is requested, and otherwise a Tensor.
ProducerOutput = Any
_UNSCALED = (None, _ops.NO_SCALE)


def allocate_output(
    x: Tensor,
    shape: Sequence[int],
    to: str | None,
    global_scale: GlobalScale,
    layout: str | None,
    rotate: bool | None,
) -> ProducerOutput:
    """Allocates an output of `shape` on the device of `x`. If `to` is None, it has the dtype of
    `x`, or bfloat16 if `x` holds 4-bit codes."""
    if to is None:
        # PyTorch parses separate sizes faster than a sequence, and each keyword costs time too.
        if x.dtype is not torch.uint8:
            return x.new_empty(*shape or (0,))
        return x.new_empty(*shape or (0,), dtype=torch.bfloat16)
    is_unit_scale = type(global_scale) in (float, int) and global_scale == 1
    # Codes and scales may be uint8, and then autograd can track only the global scale.
    return allocate_like(x, shape, to, layout, bool(rotate), not is_unit_scale or x.requires_grad)


def split_global_scale(global_scale: GlobalScale) -> tuple[Tensor | None, float]:
    """Returns `global_scale` as `(calibrated, constant)`: a tensor or None, and a positive number,
    `NO_SCALE` or `DYNAMIC_SCALE`."""
    if global_scale is None:
        return _UNSCALED
    if type(global_scale) in (float, int) and 1e-38 < global_scale < 1e38:  # type: ignore[operator]
        return None, float(global_scale)
    if isinstance(global_scale, Tensor):
        return global_scale, _ops.NO_SCALE
    if global_scale == "dynamic":
        return None, _ops.DYNAMIC_SCALE
    raise ArgumentError(
        f"global_scale must be a positive number, a tensor or 'dynamic', got {global_scale!r}"
    )


def make_output_arguments(
    out: Tensor | QuantizedTensor,
    to: str | None,
    global_scale: GlobalScale,
    layout: str | None,
    rotate: bool | None,
) -> tuple[Any, ...]:
    """Returns `out` and `global_scale` as operator arguments. Raises `ArgumentError` unless `to`,
    `layout` and `rotate` match `out`."""
    calibrated, constant = _UNSCALED if global_scale is None else split_global_scale(global_scale)
    if type(out) is not QuantizedTensor:
        if to is not None:
            raise ArgumentError(f"out must be a QuantizedTensor for {to!r}, got a Tensor")
        if layout is not None or rotate:
            raise ArgumentError("layout and rotate need a 4-bit format")
        return out, None, None, _ops.UNQUANTIZED, calibrated, constant
    if (
        to not in (None, out.format)
        or layout not in (None, out.layout)
        or rotate not in (None, out.rotated)
    ):
        raise ArgumentError(
            f"out must have the format, layout and rotation {(to, layout, rotate)}, "
            f"got {(out.format, out.layout, out.rotated)}"
        )
    if (
        out.global_scale is None
        and out.format != "fp8_block"
        and global_scale is not None
        and constant != 1
    ):
        raise ArgumentError("out.global_scale must be a tensor unless global_scale is 1, got None")
    return *out.parts(), calibrated, constant
