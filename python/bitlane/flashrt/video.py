"""FlashRT's video functions: RMSNorm across the channels of bfloat16 `(B, C, T, H, W)`."""

from torch import Tensor

from .. import _ops
from ._calls import (
    ARGUMENT_NAMES,
    BF16,
    CodesAndScales,
    allocate_linear,
    check_tensor,
    run_fp4_operator,
    run_operator,
)

_VIDEO_NAMES = {
    **ARGUMENT_NAMES,
    "weight": "gamma",
    "previous_cache": "prev_cache",
    "out.scales": "scale_factors",
    "channel_scale": "awq_inv_scale",
}


def _run_channel_norm(
    x: Tensor, out: Tensor | None, *norm_arguments: Tensor | float | None
) -> Tensor:
    shape = check_tensor("x", x, BF16, 5)
    if out is None:
        out = x.new_empty(*shape)
    run_operator(
        _ops.channel_norm,
        _VIDEO_NAMES,
        x,
        *norm_arguments,
        out,
        None,
        None,
        _ops.UNQUANTIZED,
        None,
        _ops.NO_SCALE,
        None,
    )
    return out


def bf16_rms_norm_ncdhw(
    x: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Computes RMSNorm of `x`, times `gamma`, plus `bias`."""
    return _run_channel_norm(x, out, gamma, bias, eps, False, None, None)


def bf16_rms_silu_ncdhw(
    x: Tensor,
    gamma: Tensor,
    prev_cache: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    next_cache: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes SiLU of the RMSNorm of `x`. `next_cache`, if given, receives the last two frames of
    the concatenation of `prev_cache` and the output."""
    return _run_channel_norm(x, out, gamma, None, eps, True, prev_cache, next_cache), next_cache


def rms_silu_nvfp4_ndhwc_bf16(
    x: Tensor,
    gamma: Tensor,
    awq_inv_scale: Tensor | None = None,
    eps: float = 1e-6,
    *,
    packed: Tensor | None = None,
    scale_factors: Tensor | None = None,
) -> CodesAndScales:
    """Computes SiLU of the RMSNorm of `x`, times `awq_inv_scale`. The output is channels-last NVFP4
    with row-major scales."""
    batch_size, channels, frames, height, width = check_tensor("x", x, BF16, 5)
    out = allocate_linear(x, (batch_size, frames, height, width, channels), packed, scale_factors)
    norm_arguments = (x, gamma, None, eps, True, None, None)
    return run_fp4_operator(
        _ops.channel_norm,
        _VIDEO_NAMES,
        out,
        _ops.NVFP4 + _ops.LINEAR,
        awq_inv_scale,
        *norm_arguments,
    )
