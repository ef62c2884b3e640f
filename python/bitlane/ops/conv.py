"""Forward convolution in channels-last layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import QuantizedTensor, flatten_tensor
from ..quantized_weight import QuantizedWeight

Sizes = int | Sequence[int]
Input = Tensor | QuantizedTensor


def _expand_to_3d(name: str, sizes: Sizes, rank: int, default_size: int) -> tuple[int, ...]:
    """Expands `sizes`, given for the last `rank` axes, to `(time, height, width)`."""
    axis_sizes = (sizes,) * rank if isinstance(sizes, int) else tuple(sizes)
    if len(axis_sizes) != rank:
        raise ArgumentError(f"{name} must be one number or {rank}, got {sizes}")
    return (default_size,) * (3 - rank) + axis_sizes


def _convolve(
    rank: int,
    x: Input,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    kernel_size: Sizes | None,
    residual: Tensor | None,
    activation: str | None,
    out: Tensor | None,
    causal: bool = False,
    previous: Input | None = None,
) -> Tensor:
    stride, dilation = (
        _expand_to_3d("stride", stride, rank, 1),
        _expand_to_3d("dilation", dilation, rank, 1),
    )
    padding = _expand_to_3d("padding", padding, rank - causal, 0)
    if isinstance(weight, QuantizedWeight) and kernel_size is not None:
        filters, kernel = weight.parts, _expand_to_3d("kernel_size", kernel_size, rank, 1)
    elif not isinstance(weight, QuantizedWeight) and kernel_size is None:
        # If `weight` has the wrong rank, C++ rejects it before it checks the kernel size.
        filters = (weight, None, None, _ops.UNQUANTIZED, False, 0, 0)
        kernel = (1, 1, 1, *weight.shape[1:-1])[-3:]
    else:
        raise ArgumentError("kernel_size must be given for a QuantizedWeight, and only for that")
    x_parts = flatten_tensor(x)
    if out is None:
        shape = [0]
        if x_parts[0].dim() == rank + 2 and min(stride) > 0:
            shape = [*x_parts[0].shape[:-1], *weight.shape[:1]]
            for axis in range(-rank, 0):
                halo = (kernel[axis] - 1) * dilation[axis]
                total_padding = halo if causal and axis == -3 else 2 * padding[axis]
                shape[axis - 1] = max(
                    (shape[axis - 1] + total_padding - halo - 1) // stride[axis] + 1, 0
                )
        unquantized = [t for t in (x, weight, bias, residual, previous) if isinstance(t, Tensor)]
        out = x_parts[0].new_empty(
            *shape, dtype=unquantized[0].dtype if unquantized else torch.bfloat16
        )
    _ops.conv(
        *x_parts,
        *filters,
        out,
        bias,
        residual,
        *kernel,
        *stride,
        *padding,
        *dilation,
        _ops.get_option("activation", activation, _ops.OPTIONAL_ACTIVATIONS),
        causal,
        *(x_parts if previous is None else flatten_tensor(previous)),
        previous is not None,
        rank,
    )
    return out


def conv2d(
    x: Input,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    kernel_size: Sizes | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `activation(conv(x, weight) + bias + residual)`.

    `x` is `(B, H, W, C)`, `weight` is `(K, kH, kW, C)` and the output is `(B, H', W', K)`. All
    tensors are contiguous float16 or bfloat16, and C and K must be multiples of 8. `residual` may
    alias `out`.

    `x` and `weight` may also be 4-bit. A 4-bit weight is `quantize_weight(w.flatten(1), format)`
    and requires `kernel_size`. 4-bit operands are dequantized into a workspace. If no operand is
    16-bit, the output is bfloat16.
    """
    return _convolve(
        2, x, weight, bias, stride, padding, dilation, kernel_size, residual, activation, out
    )


def conv3d(
    x: Input,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    kernel_size: Sizes | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    causal: bool = False,
    previous: Input | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes a 3D convolution of `x` `(B, T, H, W, C)` with `weight` `(K, kT, kH, kW, C)`.

    It takes the options of `conv2d`. If `causal`, the time axis is padded only at the start, by
    `(kT - 1) * dilation` frames, and `padding` applies only to height and width. `previous` implies
    `causal`, and replaces the zero padding with the last frames of the previous chunk of `x`. With
    `previous` and B > 1, 4-bit scales require `layout="linear"`.
    """
    causal = causal or previous is not None
    return _convolve(
        3,
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        kernel_size,
        residual,
        activation,
        out,
        causal,
        previous,
    )
