"""FlashRT's RMSNorm and LayerNorm functions. `residual + x` is stored to `residual`."""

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
    CodesAndScales,
    allocate_swizzled,
    check_swizzled,
    check_tensor,
    run_fp4_operator,
    run_operator,
)

_LAYER_NORM_NAMES = {**ARGUMENT_NAMES, "weight": "gamma", "bias": "beta"}
_FP8_NAMES = {**_LAYER_NORM_NAMES, "out.codes": "out"}
_INV_S_NAMES = {**ARGUMENT_NAMES, "weight": "inv_s"}
_NORMED_NAMES = {**ARGUMENT_NAMES, "out": "normed"}
_QUANTIZED_NAMES = {**ARGUMENT_NAMES, "x": "normed"}
_UNMODULATED = (None,) * 5


def _run_rms_norm(
    dtype: torch.dtype,
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    packed: Tensor | None,
    sfa: Tensor | None,
    names: ArgumentNames = _INV_S_NAMES,
) -> CodesAndScales:
    rows, width = check_tensor("x", x, dtype)
    out = allocate_swizzled(x, rows, width, packed, sfa)
    norm_arguments = (x, False, eps, weight, False, None, residual, *_UNMODULATED)
    return run_fp4_operator(_ops.norm, names, out, _ops.NVFP4, None, *norm_arguments)


def rms_norm_fp4_sfa_fp16(
    x: Tensor, packed: Tensor | None = None, sfa: Tensor | None = None
) -> CodesAndScales:
    """Computes RMSNorm of `x`."""
    return _run_rms_norm(FP16, None, x, None, 1e-6, packed, sfa)


def residual_add_rms_norm_fp4_sfa_fp16(
    residual: Tensor, x: Tensor, packed: Tensor | None = None, sfa: Tensor | None = None
) -> CodesAndScales:
    """Computes RMSNorm of `residual + x`."""
    return _run_rms_norm(FP16, residual, x, None, 1e-6, packed, sfa)


residual_add_rms_norm_fp4_sfa_v2_fp16 = residual_add_rms_norm_fp4_sfa_fp16


def residual_add_rms_norm_mul_fp4_sfa_fp16(
    residual: Tensor,
    x: Tensor,
    inv_s: Tensor,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes RMSNorm of `residual + x`, times `inv_s`."""
    return _run_rms_norm(FP16, residual, x, inv_s, 1e-6, packed, sfa)


def residual_add_rms_norm_quant_nvfp4_swizzled_bf16(
    residual: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes RMSNorm of `residual + x`, times `weight`."""
    return _run_rms_norm(BF16, residual, x, weight, eps, packed, sfa, ARGUMENT_NAMES)


def rms_norm_mul_nvfp4_bf16(
    x: Tensor,
    inv_s: Tensor,
    eps: float = 1e-6,
    *,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes RMSNorm of `x`, times `inv_s`."""
    return _run_rms_norm(BF16, None, x, inv_s, eps, packed, sfa)


def residual_add_rms_norm_nvfp4_bf16(
    residual: Tensor,
    x: Tensor,
    inv_s: Tensor | None = None,
    eps: float = 1e-6,
    *,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes RMSNorm of `residual + x`, times `inv_s`. Returns `(residual, packed, sfa)`."""
    return residual, *_run_rms_norm(BF16, residual, x, inv_s, eps, packed, sfa)


def rms_norm_quantize_fp4_sfa_bf16(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    normed: Tensor | None = None,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes RMSNorm of `x`, times `1 + weight`, in two launches. Returns
    `(normed, packed, sfa)`: the result in bfloat16, and the NVFP4 codes and scales of `normed`."""
    rows, width = check_tensor("x", x, BF16)
    out = allocate_swizzled(x, rows, width, packed, sfa)
    if normed is None:
        normed = x.new_empty(rows, width)
    else:
        check_tensor("normed", normed, BF16)
    if packed is not None or sfa is not None:
        check_swizzled(x, *out)  # Must raise before the first launch writes `normed`.
    norm_arguments = (x, False, eps, weight, True, None, None, *_UNMODULATED)
    run_operator(
        _ops.norm,
        _NORMED_NAMES,
        *norm_arguments,
        normed,
        None,
        None,
        _ops.UNQUANTIZED,
        None,
        _ops.NO_SCALE,
        None,
    )
    input_arguments = (normed, _ops.NO_ACTIVATION)
    return normed, *run_fp4_operator(
        _ops.activation, _QUANTIZED_NAMES, out, _ops.NVFP4, None, *input_arguments
    )


def _make_layer_norms(
    dtype: torch.dtype, default_eps: float
) -> tuple[Callable[..., Tensor], Callable[..., CodesAndScales]]:
    def layer_norm_fp8(
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        eps: float = default_eps,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Computes LayerNorm of `x`, as float8_e4m3fn with no scale."""
        rows, width = check_tensor("x", x, dtype)
        if out is None:
            out = x.new_empty(rows, width, dtype=FP8)
        norm_arguments = (x, True, eps, gamma, False, beta, None, *_UNMODULATED)
        run_operator(
            _ops.norm, _FP8_NAMES, *norm_arguments, out, None, None, _ops.FP8, None, 1.0, None
        )
        return out

    def layer_norm_nvfp4(
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        inv_s: Tensor | None = None,
        eps: float = default_eps,
        *,
        packed: Tensor | None = None,
        sfa: Tensor | None = None,
    ) -> CodesAndScales:
        """Computes LayerNorm of `x`, times `inv_s`."""
        rows, width = check_tensor("x", x, dtype)
        out = allocate_swizzled(x, rows, width, packed, sfa)
        norm_arguments = (x, True, eps, gamma, False, beta, None, *_UNMODULATED)
        return run_fp4_operator(
            _ops.norm, _LAYER_NORM_NAMES, out, _ops.NVFP4, inv_s, *norm_arguments
        )

    return layer_norm_fp8, layer_norm_nvfp4


layer_norm_fp8_fp16, layer_norm_nvfp4_fp16 = _make_layer_norms(FP16, 1e-5)
layer_norm_fp8_bf16, layer_norm_nvfp4_bf16 = _make_layer_norms(BF16, 1e-6)
