"""GEMM and grouped GEMM with quantized weights."""

from typing import Any

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import QuantizedTensor, flatten_tensor
from ..quantized_weight import QuantizedWeight, require_weight
from ._output_spec import GlobalScale, ProducerOutput, allocate_output, make_output_arguments


def linear(
    x: Tensor | QuantizedTensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    activation: str | None = None,
    gated: bool | None = None,
    to: str | None = None,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> ProducerOutput:
    """Computes `activation(x @ weight.T + bias)`.

    `x` is `(..., K)`, `weight` is `(N, K)` and `bias` is `(N,)`. `x` is 16-bit, or has the format
    and rotation of `weight`. A block-FP8 weight also accepts a static FP8 `x`, and with such a
    weight a 16-bit `x` is first quantized per 1x128 block.

    `activation` is `"silu"`, `"gelu"`, `"gelu_tanh"` or `"relu2"`. If `gated`, the output is
    `activation(gate) * up`, `(..., N / 2)`. `gated` defaults to True if `weight` is gated and
    `activation` is given.

    `to` and the options after it are described in `bitlane.ops.producers`. An unquantized output is
    float16 or bfloat16, like `bias`. It defaults to the dtype of a 16-bit `x`, else that of `bias`,
    else bfloat16. With `offsets`, this function computes `grouped_linear`.
    """
    require_weight("weight", weight)
    activation_id = _ops.get_option("activation", activation, _ops.OPTIONAL_ACTIVATIONS)
    if gated is None:
        gated = weight.gated and activation is not None
    x_parts = flatten_tensor(x)
    if out is None:
        data = x_parts[0]
        shape = [*data.shape] or [0]
        shape[-1] = weight.shape[-2] // (2 if gated else 1)
        if to is not None:
            out = allocate_output(data, shape, to, global_scale, layout, rotate)
        elif data is x and out_dtype is None:
            out = data.new_empty(*shape)
        else:
            default_dtype = torch.bfloat16 if bias is None else bias.dtype
            out = data.new_empty(*shape, dtype=out_dtype or default_dtype)
    if out_dtype is not None and out_dtype != getattr(out, "dtype", None):
        actual = out.format if isinstance(out, QuantizedTensor) else out.dtype
        raise ArgumentError(f"out must have out_dtype, {out_dtype}, got {actual}")
    output_arguments = make_output_arguments(out, to, global_scale, layout, rotate)
    _ops.linear(
        *x_parts,
        *weight.parts,
        *output_arguments,
        channel_scale,
        bias,
        offsets,
        activation_id,
        gated,
    )
    return out


def grouped_linear(
    x: Tensor | QuantizedTensor,
    weight: QuantizedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> ProducerOutput:
    """Computes `linear`, with its `options`, for consecutive row groups of `x` `(M, K)`.

    `weight` is `(G, N, K)` and `bias` is `(G, N)`. `offsets` is int32 `(G,)` and holds each group's
    end row, which need not be aligned. Each offset is read on the device and clamped to [previous
    offset, M]. Rows after the last offset give zeros.
    """
    return linear(x, weight, bias, offsets=offsets, **options)
