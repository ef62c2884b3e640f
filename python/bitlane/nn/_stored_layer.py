"""One linear layer, as a checkpoint stores it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._weight_storage import get_row_major_shapes, has_nonzero_codes, require_storage
from ..errors import ArgumentError
from ..ops.quantize_weight import quantize_weight
from ..quantization._checkpoint_layouts import BLOCK_FP8, CheckpointLayout
from . import _partial_blocks

BIAS, PRE_QUANT_SCALE = "bias", "pre_quant_scale"
# No output depends on these scales, unless a native GEMM uses the layout's input scale. So they are
# saved as they were loaded, and their values, shapes and dtypes are not validated.
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale", "output_scale")

_E4M3 = torch.float8_e4m3fn
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_E4M3_BYTE = 0x7E

Layer = dict[str, Tensor]  # Keyed by the last component of each tensor's name


@dataclass(frozen=True)
class LinearSpec:
    """The name and shape of a linear layer that a module expects in a checkpoint."""

    prefix: str  # The prefix of its tensor names, which is empty or ends in a dot
    out_features: int
    in_features: int
    has_bias: bool


def get_possible_names(layout: CheckpointLayout) -> tuple[str, ...]:
    return (*layout.weight_names, *ACTIVATION_SCALES, PRE_QUANT_SCALE, BIAS)


def _get_expected_types(
    spec: LinearSpec, layout: CheckpointLayout
) -> dict[str, tuple[object, Sequence[torch.dtype]]]:
    """Returns each tensor's shape and allowed dtypes. A shape of None means one element."""
    n, k = spec.out_features, spec.in_features
    codes, scales = get_row_major_shapes((n, k), layout.format)
    is_4bit = layout.format == "nvfp4"
    expected: dict[str, tuple[object, Sequence[torch.dtype]]] = {
        layout.codes: (codes, [torch.uint8 if is_4bit else _E4M3]),
        layout.scales: (scales, [_E4M3] if is_4bit else [*_FLOAT_DTYPES, torch.float8_e8m0fnu]),
    }
    if layout.global_scale is not None:
        expected[layout.global_scale] = (None, _FLOAT_DTYPES)
    return expected | {PRE_QUANT_SCALE: ((k,), _FLOAT_DTYPES), BIAS: ((n,), _FLOAT_DTYPES)}


def _check_scale(key: str, scale: Tensor, may_be_zero: bool) -> None:
    if scale.dtype is _E4M3 and int(scale.view(torch.uint8).max()) <= _MAX_E4M3_BYTE:
        return
    values = scale.float()
    is_invalid = ~values.isfinite() | values.signbit() | ((values == 0) & (not may_be_zero))
    if is_invalid.any():
        index = is_invalid.nonzero()[0].tolist()
        rule = "not negative" if may_be_zero else "positive"
        location = f" at {index}" if scale.numel() > 1 else ""
        raise ArgumentError(
            f"{key} must be finite and {rule}, got {values[tuple(index)]:g}{location}"
        )


def _check_global_scale(key: str, scale: Tensor, codes: Tensor, layout: CheckpointLayout) -> None:
    """Validates `scale`. A zero multiplier (infinite divisor) requires all-zero `codes`."""
    if float(scale) != (torch.inf if layout.global_scale_is_reciprocal else 0):
        _check_scale(key, scale, may_be_zero=not layout.global_scale_is_reciprocal)
    elif has_nonzero_codes(codes):
        raise ArgumentError(
            f"{key} must be finite and positive for a weight with non-zero codes, "
            f"got {float(scale):g}"
        )


def read_layer(
    tensors: Mapping[str, Tensor], prefix: str, spec: LinearSpec, layout: CheckpointLayout
) -> Layer:
    """Returns the validated tensors of the layer `spec` under `prefix` in `tensors`."""
    prefix += spec.prefix
    required = (*layout.weight_names, *[BIAS] * spec.has_bias)
    layer = {}
    for name in get_possible_names(layout):
        if prefix + name in tensors:
            layer[name] = tensors[prefix + name].detach()
            require_storage(prefix + name, layer[name])
    for name, (shape, dtypes) in _get_expected_types(spec, layout).items():
        key, tensor = prefix + name, layer.get(name)
        if tensor is None:
            if name in required:
                raise ArgumentError(f"{key} is missing")
            continue
        if name == BIAS and not spec.has_bias:
            raise ArgumentError(f"{key} must be absent, because this layer has no bias")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise ArgumentError(f"{key} must have the dtype {allowed}, got {tensor.dtype}")
        if tensor.numel() != 1 if shape is None else tensor.shape != shape:
            rule = "one element" if shape is None else f"the shape {shape}"
            raise ArgumentError(f"{key} must have {rule}, got the shape {tuple(tensor.shape)}")
        if name == layout.global_scale:
            _check_global_scale(key, tensor, layer[layout.codes], layout)
        elif name not in (layout.codes, BIAS):
            _check_scale(key, tensor, may_be_zero=True)
    return layer


def have_equal_tensor(layers: Sequence[Mapping[str, Tensor]], name: str | None) -> bool:
    """Returns whether the tensor `name` is equal in all `layers`, or absent from all."""
    first, *others = (layer.get(name or "") for layer in layers)
    if first is None:
        return all(other is None for other in others)
    return all(
        other is not None and first.flatten().tolist() == other.flatten().tolist()
        for other in others
    )


def get_input_scale(layers: Sequence[Layer], layout: CheckpointLayout) -> float | None:
    """Returns the maximum activation global scale of `layers`, as a multiplier.

    Returns None unless every layer has a finite, positive scale: zero and infinity mark an
    uncalibrated layer.
    """
    multipliers = []
    for layer in layers:
        scale = layer.get(layout.input_scale or "")
        if scale is None or scale.numel() != 1 or not 0 < float(scale) < torch.inf:
            return None
        multipliers.append(1 / float(scale) if layout.global_scale_is_reciprocal else float(scale))
    return max(multipliers)


def unify_partial_blocks(
    layers: Sequence[Layer], weights: Sequence[Tensor], is_expert_pair: bool
) -> None:
    """Requantizes the block-FP8 `layers` whose partial blocks transformers would misread."""
    is_stacked = is_expert_pair and _partial_blocks.is_misread_when_stacked(weights[0].shape)
    all_scales = [layer[BLOCK_FP8.scales] for layer in layers]
    for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        axes = _partial_blocks.find_misread_axes(weight.shape)
        if axes or is_stacked:
            scales = _partial_blocks.unify_scales(all_scales, axes, is_stacked)[index]
            layer[BLOCK_FP8.scales] = scales
            layer[BLOCK_FP8.codes] = _partial_blocks.encode_with_scales(weight, scales)


def quantize_layers(
    weights: Sequence[Tensor], layout: CheckpointLayout, global_scale: Tensor | None = None
) -> list[Layer]:
    """Quantizes the `weights` of layers that have the same input.

    The layers share a global scale, as inference engines that fuse them require. It is
    `global_scale`, or by default computed from their common amax.
    """
    if layout.global_scale is None:
        quantized = [quantize_weight(weight.contiguous(), layout.format) for weight in weights]
        return [{layout.codes: result.codes, layout.scales: result.scales} for result in quantized]
    fused = quantize_weight(torch.cat([*weights]), layout.format, global_scale=global_scale)
    codes, scales, scale = fused.state_dict().values()
    if layout.global_scale_is_reciprocal:
        scale = scale.reciprocal().reshape(1)
    row_counts = [len(weight) for weight in weights]
    return [
        dict(zip(layout.weight_names, (*pair, scale), strict=True))
        for pair in zip(codes.split(row_counts), scales.split(row_counts), strict=True)
    ]
