"""Weight quantization."""

import torch
from torch import Tensor

from .. import _ops
from .._weight_storage import (
    FORMATS,
    allocate_row_major,
    broadcast_global_scale,
    convert_weight_layout,
    copy_if_misaligned,
)
from ..errors import ArgumentError
from ..quantized_tensor import FOUR_BIT
from ..quantized_weight import QuantizedWeight
from ._output_spec import GlobalScale, split_global_scale


def quantize_weight(
    w: Tensor,
    format: str,
    gated: bool = False,
    *,
    global_scale: GlobalScale = None,
    rotate: bool = False,
    out: QuantizedWeight | None = None,
) -> QuantizedWeight:
    """Quantizes a float32, float16 or bfloat16 weight `w`, `(N, K)` or `(G, N, K)`.

    K must be a multiple of 16. N, or each half of N if `gated`, must be a multiple of 16 for
    `"fp8_block"`, and of 8 for `"nvfp4"` and `"e0m3"`. For the 4-bit formats, `global_scale`
    defaults to `"dynamic"`, which derives it from the amax of each matrix, and `rotate` applies a
    Hadamard rotation to each block before quantization.
    """
    encoding = _ops.get_option("format", format, FORMATS) + bool(rotate)
    if w.dim() not in (2, 3):
        raise ArgumentError(f"w must have 2 to 3 dimensions, got shape {tuple(w.shape)}")
    if out is not None:
        _check_out(out, (format, gated, rotate, w.shape, w.device))
    calibrated, constant = split_global_scale(global_scale)
    if constant > 0:
        calibrated = w.new_full((), constant, dtype=torch.float32)
    multipliers = None
    if calibrated is not None:
        multipliers = broadcast_global_scale(calibrated.clone(), w.shape, gated)
    elif format in FOUR_BIT or global_scale is not None:
        multipliers = w.new_empty(*w.shape[:-2], 2 if gated else 1, dtype=torch.float32)

    if out is not None and out.parts[1] is not None:
        codes, scales = out.parts[0], out.parts[1]
    else:
        codes, scales = allocate_row_major(w, w.shape, format, gated)
    parts = (codes, scales, multipliers, encoding, gated, w.shape[-2], w.shape[-1])
    _ops.quantize_weight(copy_if_misaligned("w", w.detach()), *parts, calibrated is not None)
    if w.requires_grad:
        _record_gradient_source(scales if multipliers is None else multipliers, w)
    if out is None:
        scale = multipliers if multipliers is None or gated else multipliers[..., 0]
        scales = scales.unflatten(-2, (2, -1)) if gated and multipliers is None else scales
        return QuantizedWeight(
            codes, scales, format, gated, global_scale=scale, rotated=rotate, validate=False
        )
    if out.order == "cells":
        convert_weight_layout(parts, out.parts[0], None)
    if multipliers is not None and (out_multipliers := out.parts[2]) is not None:
        out_multipliers.copy_(multipliers)
        out.global_scale, out.divides = out_multipliers if gated else out_multipliers[..., 0], False
    return out


def _record_gradient_source(output: Tensor, w: Tensor) -> None:
    """Makes backward raise for `output`. In eager mode its autograd graph ends in an empty leaf,
    because a reference to `w` would keep the unquantized weight in memory."""
    source = w if torch.compiler.is_compiling() else w.new_empty(0, requires_grad=True)
    torch.ops.bitlane.record_writes([output], [source], "quantize_weight")


def _check_out(out: QuantizedWeight, expected: tuple[object, ...]) -> None:
    actual = (out.format, out.gated, out.rotated, out.shape, out.device)
    if actual != expected:
        raise ArgumentError(
            f"out must have the format, gating, rotation, shape and device {expected}, got {actual}"
        )
    if out.format in FOUR_BIT and out.global_scale is None:
        raise ArgumentError("out.global_scale must be a tensor, got None")
