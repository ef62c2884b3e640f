"""CPU kernels of the GEMM, MoE and convolution operators.

C++ validates, dequantizes and quantizes, and PyTorch computes the matmuls.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _ops
from .._weight_storage import WeightParts
from ..quantized_tensor import TensorParts, flatten_tensor
from ._output_spec import make_output_arguments
from .producers import quantize

_NO_GROUP = -1


def _dequantize_activations(x: TensorParts, weight_encoding: int) -> Tensor:
    """Returns the values of `x` that the tensor cores would multiply, as a float64 matrix."""
    if x[3] == _ops.UNQUANTIZED and weight_encoding == _ops.FP8_BLOCK:
        x = quantize(x[0], "fp8_block").parts()
    values = codes = x[0]
    if x[3] != _ops.UNQUANTIZED:
        width = codes.shape[-1] * (2 if codes.dtype is torch.uint8 else 1)
        values = codes.new_empty(*codes.shape[:-1], width, dtype=torch.float32)
        _ops.dequantize(*x, values)
    # float64 is unaffected by autocast and by PyTorch's reduced-precision settings.
    return values.double().reshape(-1, values.shape[-1])


def _compute_grouped_gemm(
    x: TensorParts,
    weight: WeightParts,
    bias: Tensor | None,
    groups: Tensor,
    source_rows: Tensor | None = None,
) -> Tensor:
    """Returns a grouped GEMM whose row i multiplies row `source_rows[i]` of `x` by the weight of
    group `groups[i]`. `_NO_GROUP` gives a row of zeros, and any other invalid group a row of NaN.
    """
    codes, scales, global_scales, encoding, gated, n, k = weight
    rows = _dequantize_activations(x, encoding)
    if source_rows is not None:
        rows = rows[source_rows]
    result = rows.new_full((len(rows), n), torch.nan, dtype=torch.float32)
    result[groups == _NO_GROUP] = 0
    is_grouped = codes.dim() == 3
    dequantized_weight = result.new_empty(n, k)
    for group in groups.unique().tolist():
        if 0 <= group < (len(codes) if is_grouped else 1):
            *group_tensors, group_bias = (
                t[group] if is_grouped and t is not None else t
                for t in (codes, scales, global_scales, bias)
            )
            _ops.dequantize_weight(*group_tensors, encoding, gated, n, k, dequantized_weight)
            accumulator = rows[groups == group] @ dequantized_weight.double().T
            result[groups == group] = (
                accumulator + (0 if group_bias is None else group_bias)
            ).float()
    return result


def _apply_activation(values: Tensor, activation: int) -> Tensor:
    padded = F.pad(values, (0, -values.shape[-1] % 16)).contiguous()
    out = torch.empty_like(padded)
    _ops.activation(padded, activation, *make_output_arguments(out, None, None, None, None), None)
    return out[..., : values.shape[-1]]


def _store_output(result: Tensor, output_arguments: tuple[Any, ...]) -> None:
    out, *_, encoding, _, _, channel_scale = output_arguments
    if encoding == _ops.UNQUANTIZED:
        out.copy_(result if channel_scale is None else result * channel_scale)
    else:
        _ops.activation(result, _ops.NO_ACTIVATION, *output_arguments)


def _run_linear(*arguments: Any) -> None:
    x, weight, output_arguments = arguments[:4], arguments[4:11], arguments[11:18]
    bias, offsets, activation, gated = arguments[18:]
    rows = torch.arange(x[0].shape[:-1].numel(), device="cpu")
    groups = torch.zeros_like(rows)
    if offsets is not None:
        groups = torch.searchsorted(offsets.cummax(0).values.long(), rows, right=True)
        groups[groups == len(offsets)] = _NO_GROUP
    accumulator = _compute_grouped_gemm(x, weight, bias, groups)
    gate, up = accumulator.chunk(2, -1) if gated else (accumulator, 1)
    result = _apply_activation(gate, activation) * up
    _store_output(result.view(*x[0].shape[:-1], result.shape[-1]), output_arguments)


def _compute_blockwise_gemm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, groups: Tensor
) -> Tensor:
    weight = (b, b_scale, None, _ops.FP8_BLOCK, False, b.shape[1], b.shape[2])
    return _compute_grouped_gemm((a, a_scale, None, _ops.FP8_BLOCK), weight, None, groups)


def _run_indexed_gemm(*arguments: Any) -> None:
    a, b, a_scale, b_scale, m_indices, out, *_ = arguments
    out.copy_(_compute_blockwise_gemm(a, b, a_scale, b_scale, m_indices))


def _run_masked_gemm(*arguments: Any) -> None:
    a, b, a_scale, b_scale, masked_m, out, _ = arguments
    row_mask = torch.arange(a.shape[1], device="cpu") < masked_m[:, None]
    groups = row_mask.nonzero()[:, 0]
    out[row_mask] = _compute_blockwise_gemm(a[row_mask], b, a_scale[row_mask], b_scale, groups).to(
        out.dtype
    )


def _run_moe(*arguments: Any) -> None:
    x, gate_up, down = arguments[:4], arguments[4:11], arguments[11:18]
    ids, weights, out, gate_up_bias, down_bias = arguments[18:23]
    activation, gated, limit, up_offset, first_expert = arguments[23:28]
    experts = ids.long().reshape(-1, ids.shape[-1]) - first_expert
    is_local = (experts >= 0) & (experts < len(down[0]))
    tokens, groups = is_local.nonzero()[:, 0], experts[is_local]

    values = _compute_grouped_gemm(x, gate_up, gate_up_bias, groups, tokens)
    if gated:
        gate, up = values.chunk(2, -1)
        values = _apply_activation(gate.clamp(max=limit), activation) * (
            up.clamp(-limit, limit) + up_offset
        )
    else:
        values = _apply_activation(values, activation)
    if down[3] != _ops.FP8_BLOCK:
        values = values.bfloat16()
    expert_outputs = _compute_grouped_gemm(
        flatten_tensor(values), down, down_bias, groups
    ).bfloat16()
    weighted_outputs = expert_outputs.double() * weights.reshape(experts.shape)[is_local, None]
    sums = weighted_outputs.new_zeros(len(experts), out.shape[-1]).index_add_(
        0, tokens, weighted_outputs
    )
    out.copy_(sums.view(out.shape))


def _run_route(logits: Tensor, weights: Tensor, ids: Tensor, normalize: bool) -> None:
    sorted_logits, sorted_ids = logits.double().sort(dim=-1, descending=True, stable=True)
    top_k = ids.shape[-1]
    ids.copy_(sorted_ids[..., :top_k])
    weights.copy_(
        (sorted_logits[..., :top_k] if normalize else sorted_logits).softmax(-1)[..., :top_k]
    )


def _apply_epilogue(
    accumulator: Tensor, addends: tuple[Tensor | None, ...], activation: int
) -> Tensor:
    preactivation = sum((addend for addend in addends if addend is not None), accumulator)
    return _apply_activation(preactivation.float(), activation)


def _run_dense_gemm(*arguments: Any) -> None:
    a, b, *output_arguments, c, bias, alpha, beta, activation, _ = arguments
    addend = None if c is None or beta == 0 else beta * c.double()
    accumulator = alpha * (a.double() @ b.double().T)
    _store_output(_apply_epilogue(accumulator, (addend, bias), activation), tuple(output_arguments))


def _run_conv(*arguments: Any) -> None:
    x, weight, (out, bias, residual) = arguments[:4], arguments[4:11], arguments[11:14]
    kernel, stride, padding, dilation = (arguments[start : start + 3] for start in range(14, 26, 3))
    activation, causal, *previous, has_previous, rank = arguments[26:]

    def dequantize_input(parts: Any) -> Tensor:
        if parts[3] == _ops.UNQUANTIZED:
            return torch.as_tensor(parts[0])
        scales = parts[1] if parts[1].dim() == 1 else parts[1].contiguous()
        values: Tensor = out.new_empty(*parts[0].shape[:-1], 2 * parts[0].shape[-1])
        _ops.dequantize(parts[0].contiguous(), scales, *parts[2:], values)
        return values

    filters = weight[0]
    if weight[3] != _ops.UNQUANTIZED:
        filters = out.new_empty(weight[5:])
        _ops.dequantize_weight(*weight, filters)
    video = dequantize_input(x) if rank == 3 else dequantize_input(x)[:, None]
    if has_previous:
        video = torch.cat([dequantize_input(previous), video], 1)
    elif causal:
        video = F.pad(video, (0, 0) * 3 + ((kernel[0] - 1) * dilation[0], 0))
    operands = (t.double().movedim(-1, 1) for t in (video, filters.view(len(filters), *kernel, -1)))
    accumulator = F.conv3d(next(operands), next(operands), None, stride, padding, dilation).movedim(
        1, -1
    )
    out.copy_(_apply_epilogue(accumulator.reshape(out.shape), (bias, residual), activation))


def _register_cpu_kernel(name: str, compute: Callable[..., None]) -> None:
    validate = _ops.native.bind(f"validate_{name}", None)

    def run_kernel(*arguments: Any) -> None:
        validate(*arguments)
        with torch.no_grad():  # `_autograd.py` has already recorded the call.
            compute(*arguments)

    _ops.library.impl(name, run_kernel, "CPU")


_register_cpu_kernel("dense_gemm", _run_dense_gemm)
_register_cpu_kernel("conv", _run_conv)
_register_cpu_kernel("linear", _run_linear)
_register_cpu_kernel("indexed_gemm", _run_indexed_gemm)
_register_cpu_kernel("masked_gemm", _run_masked_gemm)
_register_cpu_kernel("moe", _run_moe)
_register_cpu_kernel("route", _run_route)
