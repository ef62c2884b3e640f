"""Producers: fused kernels that write 16-bit rows in the next GEMM's input format, in one launch.

Inputs are float16 or bfloat16 `(..., D)`. D must be a multiple of 16, and rows must be contiguous,
uniformly strided and 16-byte aligned. All arithmetic is fp32. Every producer takes these options:

    to: `"nvfp4"`, `"e0m3"`, `"fp8"` or `"fp8_block"`, to return a `QuantizedTensor`. Without it,
        the output has the dtype of the input.
    global_scale: required by all formats except `"fp8_block"`. A number, a float32 tensor of one
        element, or `"dynamic"`, which derives it from the finite amax and takes a second pass.
    layout: the layout of 4-bit scales, `"swizzled"` (the default) or `"linear"`.
    rotate: whether a Hadamard rotation is applied to each 4-bit block before quantization.
    channel_scale: `(D,)`, in any floating-point dtype. It is the last factor applied to the values,
        as AWQ requires.
    out: the output, which is written and returned. It implies `to`, `layout` and `rotate`.
"""

from torch import Tensor

from .. import _ops
from ..quantized_tensor import QuantizedTensor, flatten_tensor
from ._output_spec import GlobalScale, ProducerOutput, allocate_output, make_output_arguments


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantizes `x`, which may also be float32. `global_scale` defaults to `"dynamic"`."""
    _ops.get_option("format", format, _ops.FORMATS)
    if global_scale is None and format != "fp8_block":
        global_scale = "dynamic"
    if out is None:
        out = allocate_output(x, x.shape, format, global_scale, layout, rotate)
    _ops.activation(
        x,
        _ops.NO_ACTIVATION,
        *make_output_arguments(out, format, global_scale, layout, rotate),
        channel_scale,
    )
    return out


def activation(
    x: Tensor,
    activation: str,
    *,
    to: str | None = None,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> ProducerOutput:
    """Applies `activation`: `"silu"`, `"gelu"` (the erf form), `"gelu_tanh"` or `"relu2"`."""
    if out is None:
        out = allocate_output(x, x.shape, to, global_scale, layout, rotate)
    activation_id = _ops.get_option("activation", activation, _ops.ACTIVATIONS)
    _ops.activation(
        x,
        activation_id,
        *make_output_arguments(out, to, global_scale, layout, rotate),
        channel_scale,
    )
    return out


def gated_activation(
    x: Tensor | QuantizedTensor,
    up: Tensor | QuantizedTensor | None = None,
    *,
    activation: str = "silu",
    to: str | None = None,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> ProducerOutput:
    """Computes `activation(x) * up`. If `up` is None, each row of `x` holds gate, then up.

    The inputs may also be 4-bit. An unquantized output is then bfloat16.
    """
    gate_parts = flatten_tensor(x)
    if out is None:
        *leading_shape, width = x.shape or (0,)
        out = allocate_output(
            gate_parts[0],
            (*leading_shape, width // 2 if up is None else width),
            to,
            global_scale,
            layout,
            rotate,
        )
    activation_id = _ops.get_option("activation", activation, _ops.ACTIVATIONS)
    output_arguments = make_output_arguments(out, to, global_scale, layout, rotate)
    if up is None:
        _ops.gated_halves(*gate_parts, activation_id, *output_arguments, channel_scale)
    else:
        _ops.gated_pair(
            *gate_parts, *flatten_tensor(up), activation_id, *output_arguments, channel_scale
        )
    return out
