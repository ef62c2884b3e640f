"""Normalization producers. They take the options that `bitlane.ops.producers` describes."""

from collections.abc import Callable

from torch import Tensor

from .. import _ops
from ..quantized_tensor import QuantizedTensor
from ._output_spec import GlobalScale, ProducerOutput, allocate_output, make_output_arguments

_CHANNEL_ACTIVATIONS = {None: False, "silu": True}


def _make_row_norm(
    name: str, subtract_mean: bool, default_eps: float
) -> Callable[..., ProducerOutput]:
    def norm(
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        eps: float = default_eps,
        one_plus_weight: bool = False,
        residual: Tensor | None = None,
        residual_gate: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        gate_out: Tensor | None = None,
        to: str | None = None,
        global_scale: GlobalScale = None,
        layout: str | None = None,
        rotate: bool | None = None,
        channel_scale: Tensor | None = None,
        out: Tensor | QuantizedTensor | None = None,
    ) -> ProducerOutput:
        """Computes `(normalize(z) * weight + bias) * (1 + scale) + shift` for each row.

        A row has at most 32768 elements. z is `residual + x * residual_gate`, and is stored to
        `residual`. Every term is optional, and has the dtype of `x`. `one_plus_weight` replaces
        `weight` with `1 + weight`. If `gate` is given, returns `(out, gate_out)`, where `gate_out`
        is `gate` broadcast to the shape of `x`.

        `residual_gate`, `scale`, `shift` and `gate` have one row per row of `x`, a single row, or
        one row per batch item: `(B, 1, D)` or `(B, D)` for an `x` of `(B, L, D)` or `(B * L, D)`.
        """
        if out is None:
            out = allocate_output(x, x.shape, to, global_scale, layout, rotate)
        if gate is not None and gate_out is None:
            gate_out = allocate_output(x, x.shape, None, None, None, None)
        _ops.norm(
            x, subtract_mean, eps, weight, one_plus_weight, bias, residual, residual_gate,
            scale, shift, gate, gate_out,
            *make_output_arguments(out, to, global_scale, layout, rotate), channel_scale,
        )  # fmt: skip
        return out if gate is None else (out, gate_out)

    norm.__name__ = norm.__qualname__ = name
    return norm


rms_norm = _make_row_norm("rms_norm", subtract_mean=False, default_eps=1e-6)
layer_norm = _make_row_norm("layer_norm", subtract_mean=True, default_eps=1e-5)


def channel_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str | None = None,
    previous_cache: Tensor | None = None,
    next_cache: Tensor | None = None,
    to: str | None = None,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> ProducerOutput:
    """Computes RMSNorm across the channels of a video `x` `(B, C, T, H, W)`.

    `activation` is None or `"silu"`. A 16-bit output has the shape of `x`. A quantized output, in
    any format except `"fp8_block"`, is channels last and requires C to be a multiple of 16. C is at
    most 4096.

    `next_cache` `(B, C, 2, H, W)` receives the last two frames of the concatenation of
    `previous_cache` (or zeros) and the 16-bit output. It may alias `previous_cache`.
    """
    if out is None:
        shape = x.shape if to is None else (*x.shape[:1], *x.shape[2:], *x.shape[1:2])
        out = allocate_output(x, shape, to, global_scale, layout, rotate)
    use_silu = _ops.get_option("activation", activation, _CHANNEL_ACTIVATIONS)
    output_arguments = make_output_arguments(out, to, global_scale, layout, rotate)
    _ops.channel_norm(
        x, weight, bias, eps, use_silu, previous_cache, next_cache, *output_arguments, channel_scale
    )
    return out
