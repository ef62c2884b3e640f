"""Helpers of the FlashRT adapters: output allocation, dtype checks and argument names in errors."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import get_swizzled_size

FP16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
CodesAndScales = tuple[Tensor, Tensor]
ArgumentNames = dict[str, str]

ARGUMENT_NAMES: ArgumentNames = {
    "out.codes": "packed",
    "out.scales": "sfa",
    "channel_scale": "inv_s",
    "residual_gate": "previous_gate",
    "gate_out": "gate",
}


def check_tensor(name: str, x: Tensor, dtype: torch.dtype, rank: int = 2) -> torch.Size:
    """Checks that the argument `name` has `dtype` and `rank` dimensions, and returns its shape."""
    shape = x.shape
    if x.dtype is not dtype or len(shape) != rank:
        raise ArgumentError(
            f"{name} must have dtype {dtype} and {rank} dimensions, "
            f"got {x.dtype} and shape {tuple(shape)}"
        )
    return shape


def allocate_swizzled(
    x: Tensor, rows: int, width: int, packed: Tensor | None, sfa: Tensor | None
) -> CodesAndScales:
    if packed is None:
        packed = x.new_empty(rows, width // 2, dtype=torch.uint8)
    if sfa is None:
        sfa = x.new_empty(get_swizzled_size(rows, width), dtype=torch.uint8)
    return packed, sfa


def check_swizzled(x: Tensor, packed: Tensor, sfa: Tensor) -> None:
    """Checks that `packed` and `sfa` can hold the NVFP4 codes and scales of the matrix `x`."""
    rows, width = x.shape
    shape, size = (rows, width // 2), get_swizzled_size(rows, width)
    if check_tensor("packed", packed, torch.uint8) != shape or packed.device != x.device:
        raise ArgumentError(
            f"packed must have shape {shape} on {x.device}, "
            f"got {tuple(packed.shape)} on {packed.device}"
        )
    if sfa.dtype not in (torch.uint8, FP8) or sfa.numel() < size or sfa.device != x.device:
        raise ArgumentError(
            f"sfa must have dtype torch.uint8 and at least {size} bytes on {x.device}, "
            f"got {sfa.numel()} of {sfa.dtype} on {sfa.device}"
        )


def allocate_linear(
    x: Tensor, shape: tuple[int, ...], packed: Tensor | None, scales: Tensor | None
) -> CodesAndScales:
    *leading_shape, width = shape
    if packed is None:
        packed = x.new_empty(*leading_shape, width // 2, dtype=torch.uint8)
    if scales is None:
        scales = x.new_empty(*leading_shape, width // 16, dtype=torch.uint8)
    return packed, scales


def _translate_error(error: ArgumentError, names: ArgumentNames) -> ArgumentError:
    return ArgumentError(
        re.sub(r"\w+(\.\w+)?", lambda match: names.get(match[0], match[0]), str(error))
    )


def run_operator(operator: Callable[..., None], names: ArgumentNames, *arguments: Any) -> None:
    """Calls `operator`. `names` maps native argument names in an error message to FlashRT's."""
    try:
        operator(*arguments)
    except ArgumentError as error:
        raise _translate_error(error, names) from None


def run_fp4_operator(
    operator: Callable[..., None],
    names: ArgumentNames,
    out: CodesAndScales,
    encoding: int,
    inv_s: Tensor | None,
    *arguments: Any,
) -> CodesAndScales:
    """Calls `operator` with the 4-bit output `out` and a global scale of 1, as FlashRT has none."""
    try:
        operator(*arguments, *out, None, encoding, None, 1.0, inv_s)
    except ArgumentError as error:
        raise _translate_error(error, names) from None
    return out


def get_e0m3_encoding(use_rht: bool) -> int:
    return _ops.E0M3 + _ops.ROTATED if use_rht else _ops.E0M3
