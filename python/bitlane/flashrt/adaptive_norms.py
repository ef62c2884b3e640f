"""FlashRT's adaptive RMSNorm functions.

`style` is `(R, 3D)` or `(1, 3D)`, with columns [scale | shift | gate]. The result is RMSNorm of z,
times 1 + scale, plus shift, and `gate` is a copy of the last third. z is `x`, or in the gated
functions `residual + x * previous_gate`, which is stored to `residual`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _ops
from ._calls import (
    ARGUMENT_NAMES,
    BF16,
    FP8,
    FP16,
    ArgumentNames,
    allocate_swizzled,
    check_tensor,
    get_e0m3_encoding,
    run_fp4_operator,
    run_operator,
)

ThreeTensors = tuple[Tensor, Tensor, Tensor]
FourTensors = tuple[Tensor, Tensor, Tensor, Tensor]
Residual = tuple[Tensor, Tensor] | tuple[None, None]  # `residual` and `previous_gate`

_NO_RESIDUAL = (None, None)
_STYLE_NAMES = {**ARGUMENT_NAMES, "scale": "style", "shift": "style", "gate": "style"}
_SF_NAMES = {**_STYLE_NAMES, "out.scales": "sf_swizzled"}
_FP8_NAMES = {**_STYLE_NAMES, "out.codes": "out", "global_scale": "scale"}


def _run_norm_to_fp4(
    dtype: torch.dtype,
    x: Tensor,
    style: Tensor,
    residual: Residual,
    packed: Tensor | None,
    sfa: Tensor | None,
    gate: Tensor | None,
    names: ArgumentNames = _STYLE_NAMES,
    encoding: int = _ops.NVFP4,
) -> ThreeTensors:
    rows, width = check_tensor("x", x, dtype)
    out = allocate_swizzled(x, rows, width, packed, sfa)
    if gate is None:
        gate = torch.empty_like(x)
    return *run_fp4_operator(
        _ops.styled_norm, names, out, encoding, None, x, style, *residual, gate
    ), gate


def _run_norm_to_fp8(
    x: Tensor,
    style: Tensor,
    residual: Residual,
    scale: Tensor,
    out: Tensor | None,
    gate: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, width = check_tensor("x", x, FP16)
    if out is None:
        out = x.new_empty(rows, width, dtype=FP8)
    if gate is None:
        gate = torch.empty_like(x)
    output_arguments = (out, None, None, _ops.FP8, scale, _ops.NO_SCALE, None)
    run_operator(_ops.styled_norm, _FP8_NAMES, x, style, *residual, gate, *output_arguments)
    return out, gate


def _make_nvfp4_norms(
    dtype: torch.dtype,
) -> tuple[
    Callable[..., ThreeTensors],
    Callable[..., ThreeTensors],
    Callable[..., FourTensors],
    Callable[..., FourTensors],
]:
    """Returns the NVFP4 adaptive norms for `dtype`, without and with a gated residual. Each has two
    signatures, because FlashRT names the scales either `sfa` or `sf_swizzled`."""

    def adaptive_norm(
        x: Tensor,
        style: Tensor,
        *,
        packed: Tensor | None = None,
        sfa: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> ThreeTensors:
        """Returns `(packed, sfa, gate)`."""
        return _run_norm_to_fp4(dtype, x, style, _NO_RESIDUAL, packed, sfa, gate)

    def adaptive_norm_sf(
        x: Tensor,
        style: Tensor,
        *,
        packed: Tensor | None = None,
        sf_swizzled: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> ThreeTensors:
        """Returns `(packed, sf_swizzled, gate)`."""
        return _run_norm_to_fp4(dtype, x, style, _NO_RESIDUAL, packed, sf_swizzled, gate, _SF_NAMES)

    def gated_residual_norm(
        x: Tensor,
        previous_gate: Tensor,
        residual: Tensor,
        style: Tensor,
        *,
        packed: Tensor | None = None,
        sfa: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> FourTensors:
        """Returns `(residual, packed, sfa, gate)`."""
        return residual, *_run_norm_to_fp4(
            dtype, x, style, (residual, previous_gate), packed, sfa, gate
        )

    def gated_residual_norm_sf(
        x: Tensor,
        previous_gate: Tensor,
        residual: Tensor,
        style: Tensor,
        *,
        packed: Tensor | None = None,
        sf_swizzled: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> FourTensors:
        """Returns `(residual, packed, sf_swizzled, gate)`."""
        return residual, *_run_norm_to_fp4(
            dtype, x, style, (residual, previous_gate), packed, sf_swizzled, gate, _SF_NAMES
        )

    return adaptive_norm, adaptive_norm_sf, gated_residual_norm, gated_residual_norm_sf


(
    adaptive_rms_norm_nvfp4_fp16,
    ada_rms_norm_quant_nvfp4_swizzled_fp16,
    gated_residual_adaptive_rms_norm_nvfp4_fp16,
    gate_res_ada_rms_norm_quant_nvfp4_swizzled_fp16,
) = _make_nvfp4_norms(FP16)
(
    adaptive_rms_norm_nvfp4_bf16,
    ada_rms_norm_quant_nvfp4_swizzled_bf16,
    gated_residual_adaptive_rms_norm_nvfp4_bf16,
    gate_res_ada_rms_norm_quant_nvfp4_swizzled_bf16,
) = _make_nvfp4_norms(BF16)


def adaptive_rms_norm_e0m3_fp16(
    x: Tensor,
    style: Tensor,
    *,
    use_rht: bool = False,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
    gate: Tensor | None = None,
) -> ThreeTensors:
    """Returns `(packed, sfa, gate)`, in E0M3."""
    return _run_norm_to_fp4(
        FP16, x, style, _NO_RESIDUAL, packed, sfa, gate, _STYLE_NAMES, get_e0m3_encoding(use_rht)
    )


def gated_residual_adaptive_rms_norm_e0m3_fp16(
    x: Tensor,
    previous_gate: Tensor,
    residual: Tensor,
    style: Tensor,
    *,
    use_rht: bool = False,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
    gate: Tensor | None = None,
) -> ThreeTensors:
    """Returns `(packed, sfa, gate)`, in E0M3."""
    return _run_norm_to_fp4(
        FP16,
        x,
        style,
        (residual, previous_gate),
        packed,
        sfa,
        gate,
        _STYLE_NAMES,
        get_e0m3_encoding(use_rht),
    )


def adaptive_rms_norm_fp8_static_fp16(
    x: Tensor,
    style: Tensor,
    scale: Tensor,
    *,
    out: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(out, gate)`, where `out` is the result divided by `scale`, as float8_e4m3fn."""
    return _run_norm_to_fp8(x, style, _NO_RESIDUAL, scale, out, gate)


def gate_res_ada_rms_norm_quant_fp8_static_fp16(
    x: Tensor,
    previous_gate: Tensor,
    residual: Tensor,
    style: Tensor,
    scale: Tensor,
    *,
    out: Tensor | None = None,
    gate: Tensor | None = None,
) -> ThreeTensors:
    """Returns `(residual, out, gate)`, where `out` is the result divided by `scale`."""
    return residual, *_run_norm_to_fp8(x, style, (residual, previous_gate), scale, out, gate)
