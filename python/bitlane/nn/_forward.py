"""The steps of a quantized module's forward: input conversion, checkpoint scales and the GEMM."""

from typing import Any

import torch
from torch import Tensor

from .._weight_storage import copy_if_misaligned, require_storage
from ..errors import ArgumentError
from ..ops.linear import linear
from ..ops.producers import quantize
from ..quantized_tensor import QuantizedTensor
from ._fused_weight import Buffers, FusedWeight
from ._stored_layer import PRE_QUANT_SCALE
from .packed_module import PackedModule

Input = Tensor | QuantizedTensor

_16BIT_DTYPES = (torch.bfloat16, torch.float16)


def cast_input(module: PackedModule, x: Input) -> tuple[Any, torch.dtype, torch.dtype]:
    """Returns `x` as a kernel operand, the GEMM's output dtype and the module's output dtype."""
    if isinstance(x, QuantizedTensor):
        dtype = module.device_anchor.dtype
        return x, dtype if dtype in _16BIT_DTYPES else torch.bfloat16, dtype
    dtype = x.dtype
    if dtype in _16BIT_DTYPES and x.is_contiguous():
        return copy_if_misaligned("x", x), dtype, dtype
    if dtype not in _16BIT_DTYPES and dtype is not torch.float32:
        raise ArgumentError(f"x must be float16, bfloat16 or float32, got {dtype}")
    require_storage("x", x)
    compute_dtype = dtype if dtype in _16BIT_DTYPES else torch.bfloat16
    return x.to(compute_dtype).contiguous(), compute_dtype, dtype


def runs_native_gemm(module: PackedModule, weight: FusedWeight, x: Input) -> bool:
    """Returns whether a native GEMM would run for `weight` and the row count of `x`, quantized."""
    if not module.has_native_kernels:
        return False
    return x.shape[:-1].numel() >= weight.get_native_gemm_min_rows(x.device)


def get_input_scale(
    module: PackedModule, weight: FusedWeight, buffers: Buffers, x: Input
) -> Tensor | None:
    """Returns the global scale for quantizing the input `x` to NVFP4, or None not to quantize it.

    Quantizing activations costs accuracy, so the checkpoint must declare it, and a native GEMM must
    run this call.
    """
    scale = buffers[weight.input_scale_name]
    if scale is None or not module.quantizes_activations:
        return None
    return scale if runs_native_gemm(module, weight, x) else None


def scale_input(module: PackedModule, weight: FusedWeight, buffers: Buffers, x: Input) -> Input:
    """Applies the checkpoint's channel scale and input scale for `weight` to `x`."""
    channel_scale = buffers[weight.channel_scale_name]
    if isinstance(x, QuantizedTensor):
        if channel_scale is not None:
            raise ArgumentError(f"x must not be quantized, for a layer with {PRE_QUANT_SCALE}")
    elif (input_scale := get_input_scale(module, weight, buffers, x)) is not None:
        return quantize(x, "nvfp4", global_scale=input_scale, channel_scale=channel_scale)
    elif channel_scale is not None:
        return (x * channel_scale).to(x.dtype)
    return x


def get_bias(weight: FusedWeight, buffers: Buffers, dtype: torch.dtype) -> Tensor | None:
    bias = buffers[weight.bias_name]
    return bias if bias is None or bias.dtype is dtype else bias.to(dtype)


def run_gemm(
    weight: FusedWeight, buffers: Buffers, x: Input, dtype: torch.dtype, **options: Any
) -> Any:
    """Calls `linear` with `options`. An unquantized output has `dtype`."""
    view, bias = weight.get_view(buffers), get_bias(weight, buffers, dtype)
    return linear(x, view, bias, out_dtype=None if "to" in options else dtype, **options)


def run_linear(module: PackedModule, weight: FusedWeight, x: Input) -> Any:
    """Returns `x @ weight.T + bias`, for any input `x` that `module` accepts."""
    x, dtype, result_dtype = cast_input(module, x)
    buffers = module.get_buffers(x)
    result = run_gemm(weight, buffers, scale_input(module, weight, buffers, x), dtype)
    return result if dtype is result_dtype else result.to(result_dtype)
