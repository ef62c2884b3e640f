"""Several checkpoint layers, fused into the weight of one GEMM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _ops
from .._weight_storage import FORMATS, get_row_major_shapes
from ..errors import ArgumentError
from ..quantization._checkpoint_layouts import CheckpointLayout, get_checkpoint_layout
from ..quantized_weight import QuantizedWeight
from . import _stored_layer
from ._stored_layer import BIAS, PRE_QUANT_SCALE, Layer, LinearSpec

Buffers = dict[str, Tensor | None]


@dataclass(frozen=True)
class FusedWeightData:
    """Validated tensors, ready to be stored in the buffers of a `FusedWeight`."""

    layout: CheckpointLayout
    weight: QuantizedWeight
    bias: Tensor | None
    input_scale: Tensor | None
    channel_scale: Tensor | None
    extra_tensors: list[Layer]


def _concatenate_layers(groups: Sequence[Sequence[Layer]], name: str, like: Tensor) -> Tensor:
    """Concatenates each group's tensors `name` into `(groups, rows, ...)`.

    The result has the device and dtype of `like`.
    """
    row_counts = [len(layer[name]) for layer in groups[0]]
    result = like.new_empty(len(groups), sum(row_counts), *groups[0][0][name].shape[1:])
    for matrix, layers in zip(result, groups, strict=True):
        for part, layer in zip(matrix.split(row_counts), layers, strict=True):
            part.copy_(layer[name])
    return result


class FusedWeight:
    """The weight of one GEMM. The layers of each group are concatenated along N.

    If `stacked`, each group is an expert. The tensors are buffers of the module that runs the GEMM,
    with `name` as their prefix, and each method takes that module's `buffers`. Offloading libraries
    move or replace the buffers of the modules whose calls they observe, so this object keeps no
    reference to a buffer.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[Sequence[LinearSpec]],
        format: str,
        *,
        gated: bool = False,
        stacked: bool = False,
    ) -> None:
        self.groups, self.gated, self.stacked = groups, gated, stacked
        self.format = get_checkpoint_layout(format).format
        self.specs = [spec for group in groups for spec in group]
        n, k = sum(spec.out_features for spec in groups[0]), groups[0][0].in_features
        self.shape = torch.Size((*[len(groups)] * stacked, n, k))
        self._operator_fields = (FORMATS[format], gated, n, k)
        suffixes = ("codes", "scales", "global_scales", "bias", "input_scale", "channel_scale")
        self.buffer_names = [f"{name}_{suffix}" for suffix in suffixes]
        self.codes_name, self.scales_name, self.global_scales_name = self.buffer_names[:3]
        self.bias_name, self.input_scale_name, self.channel_scale_name = self.buffer_names[3:]
        self.layout: CheckpointLayout | None = None
        # Each layer's small tensors as they were loaded, on the CPU. The buffers cannot reproduce
        # them bit for bit: a scale may have been stored as a reciprocal, or in fewer than 32 bits.
        self.extra_tensors: list[Layer] = []

    def __repr__(self) -> str:
        return f"{self.format}, {tuple(self.shape)}, bias={self.specs[0].has_bias}"

    def get_stored_size(self) -> int:
        """Returns the size of the codes and scales in bytes, without padding."""
        shapes = [
            get_row_major_shapes((s.out_features, s.in_features), self.format) for s in self.specs
        ]
        scale_bytes = 1 if self.format == "nvfp4" else 4
        return sum(math.prod(codes) + scale_bytes * math.prod(scales) for codes, scales in shapes)

    def get_view(self, buffers: Buffers) -> QuantizedWeight:
        """Returns a weight that shares memory with `buffers`, in their current layout."""
        codes = buffers[self.codes_name]
        if codes is None:
            raise ArgumentError("this module has no weights yet. Call load_state_dict or quantize")
        scales, global_scales = buffers[self.scales_name], buffers[self.global_scales_name]
        parts = (codes, scales, global_scales, *self._operator_fields)
        return QuantizedWeight._wrap(parts, self.shape, self.format)

    def make_buffers(self, weight: QuantizedWeight) -> Buffers:
        return dict(zip(self.buffer_names[:3], weight.parts[:3], strict=True))

    def get_native_gemm_min_rows(self, device: torch.device) -> float:
        """Returns the minimum row count at which a native GEMM runs on `device`, or infinity."""
        if device.type != "cuda":
            return math.inf
        encoding, gated, n, k = self._operator_fields
        shape = (n // 2 if gated else n, k)
        return _query_native_gemm(encoding, *shape, self.specs[0].has_bias, device.index)

    def find_conflicting_tensor(
        self, layers: Sequence[Layer], layout: CheckpointLayout
    ) -> str | None:
        """Returns the name of a tensor that must be equal across `layers` but is not, or None."""
        shared_names = [PRE_QUANT_SCALE] if self.gated else [PRE_QUANT_SCALE, layout.global_scale]
        return next(
            (name for name in shared_names if not _stored_layer.have_equal_tensor(layers, name)),
            None,
        )

    def assemble_data(
        self, tensors: Mapping[str, Tensor], prefix: str, layout: CheckpointLayout, anchor: Tensor
    ) -> FusedWeightData:
        """Validates the layers and copies them to the device of `anchor`, without side effects."""
        groups = [
            [_stored_layer.read_layer(tensors, prefix, spec, layout) for spec in group]
            for group in self.groups
        ]
        for specs, layers in zip(self.groups, groups, strict=True):
            keys = [prefix + spec.prefix for spec in specs]
            if name := self.find_conflicting_tensor(layers, layout):
                raise ArgumentError(f"{' and '.join(key + name for key in keys)} must be equal")
            if self.stacked and PRE_QUANT_SCALE in layers[0]:
                raise ArgumentError(
                    f"{keys[0]}{PRE_QUANT_SCALE} must be absent: experts do not support AWQ scales"
                )

        def concatenate(name: str, dtype: torch.dtype) -> Tensor:
            result = _concatenate_layers(groups, name, anchor.to(dtype))
            return result if self.stacked else result[0]

        first_layer = groups[0][0]
        is_4bit = layout.global_scale is not None
        scales = concatenate(
            layout.scales, first_layer[layout.scales].dtype if is_4bit else torch.float
        )
        global_scale = None
        if layout.global_scale is not None:
            values = [[float(layer[layout.global_scale]) for layer in group] for group in groups]
            global_scale = torch.tensor(values, dtype=torch.float32, device="cpu")
            global_scale = _convert_global_scale(global_scale, layout).to(anchor.device)
            global_scale = global_scale if self.gated else global_scale[:, :1]
            global_scale = global_scale if self.stacked else global_scale[0]
        elif self.gated:
            scales = scales.unflatten(-2, (2, -1))
        weight = QuantizedWeight(
            concatenate(layout.codes, first_layer[layout.codes].dtype),
            scales,
            self.format,
            self.gated,
            global_scale=global_scale,
            validate=False,
        )
        buffered_names = (layout.codes, BIAS, *[layout.scales] * is_4bit)
        extra_tensors = [
            {
                name: t.to("cpu", copy=True)
                for name, t in layer.items()
                if name not in buffered_names
            }
            for group in groups
            for layer in group
        ]
        input_scale = None if self.stacked else _stored_layer.get_input_scale(groups[0], layout)
        channel_scale = first_layer.get(PRE_QUANT_SCALE)
        return FusedWeightData(
            layout,
            weight,
            concatenate(BIAS, anchor.dtype) if BIAS in first_layer else None,
            None if input_scale is None else anchor.new_tensor([input_scale], dtype=torch.float32),
            None if channel_scale is None else channel_scale.to(anchor.device, copy=True),
            extra_tensors,
        )

    def fill_buffers(self, buffers: Buffers, data: FusedWeightData) -> Buffers:
        """Returns `buffers` updated with `data`.

        Existing buffers are overwritten in place, because a CUDA graph may have captured their
        addresses.
        """
        tensors = (data.bias, data.input_scale, data.channel_scale)
        updated = dict(zip(self.buffer_names, data.weight.parts[:3] + tensors, strict=True))
        for name, new_buffer in updated.items():
            old_buffer = buffers[name]
            if (
                old_buffer is not None
                and new_buffer is not None
                and (old_buffer.shape, old_buffer.dtype) == (new_buffer.shape, new_buffer.dtype)
            ):
                old_buffer.detach().copy_(new_buffer)
                updated[name] = old_buffer
        self.layout, self.extra_tensors = data.layout, data.extra_tensors
        return updated

    def export_layers(self, buffers: Buffers, indices: Sequence[int]) -> list[Layer]:
        """Returns CPU copies of the current tensors of the layers at `indices` in `self.specs`."""
        layout = self.layout
        if layout is None:
            return [{} for _ in indices]
        codes, scales = self.get_view(buffers)._get_unpacked_tensors()
        row_counts = [spec.out_features for spec in self.specs]
        scale_row_counts = [get_row_major_shapes((n, 16), self.format)[1][0] for n in row_counts]
        split_tensors = {layout.codes: codes.flatten(0, -2).split(row_counts)}
        split_tensors[layout.scales] = scales.flatten(0, -2).split(scale_row_counts)
        if (bias := buffers[self.bias_name]) is not None:
            split_tensors[BIAS] = bias.flatten().split(row_counts)
        if (channel_scale := buffers[self.channel_scale_name]) is not None:
            split_tensors[PRE_QUANT_SCALE] = (channel_scale,) * len(row_counts)
        if (global_scales := buffers[self.global_scales_name]) is not None:
            global_scales = global_scales.detach().cpu().view(len(self.groups), -1)
            global_scales = global_scales.expand(-1, len(self.groups[0])).flatten()

        layers = []
        for index in indices:
            layer = {name: tensor.clone() for name, tensor in self.extra_tensors[index].items()}
            for name, splits in split_tensors.items():
                current = splits[index].detach().to("cpu", copy=True)
                if name not in layer or not torch.equal(layer[name].float(), current.float()):
                    layer[name] = current
            if global_scales is not None and layout.global_scale is not None:
                stored = layer[layout.global_scale]
                if _convert_global_scale(stored.float(), layout) != global_scales[index]:
                    current = _convert_global_scale(global_scales[index].clone(), layout)
                    layer[layout.global_scale] = current.reshape(stored.shape)
            layers.append(layer)
        return layers


def _convert_global_scale(scale: Tensor, layout: CheckpointLayout) -> Tensor:
    """Converts a stored global scale to a multiplier, or a multiplier to the stored form."""
    return scale.reciprocal() if layout.global_scale_is_reciprocal else scale


def _query_native_gemm(*arguments: int) -> float:
    min_rows = _ops.native.get_native_gemm_min_rows(*arguments)
    return math.inf if min_rows is None else float(min_rows)


# Equivalent to `torch.compiler.assume_constant_result`, whose import takes a second.
_query_native_gemm._dynamo_marked_constant = True  # type: ignore[attr-defined]
