"""The base class of quantized modules: loading, quantizing, saving and moving weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import variants
from .._weight_storage import require_storage
from ..errors import ArgumentError
from ..quantization._checkpoint_layouts import (
    BLOCK_FP8,
    CheckpointLayout,
    detect_checkpoint_layout,
    get_checkpoint_layout,
)
from ..quantized_tensor import QuantizedTensor
from ..quantized_weight import QuantizedWeight
from . import _library_patches, _overrides, _stored_layer
from ._fused_weight import Buffers, FusedWeight
from ._stored_layer import BIAS, LinearSpec

Module = TypeVar("Module", bound="PackedModule")


def are_sizes_supported(*sizes: int) -> bool:
    """Returns whether the kernels support a layer with the dimensions `sizes`."""
    return all(size > 0 and size % 16 == 0 for size in sizes)


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not are_sizes_supported(size):
            raise ArgumentError(f"{name} must be a positive multiple of 16, got {size}")


class PackedModule(nn.Module):
    """A module starts without weights, and gets them from `load_state_dict` or `quantize`.

    `state_dict` gives copies on the CPU, in the public layout that was read. `to` moves the
    weights, and casts only biases. Inputs are float16, bfloat16, float32, which is multiplied as
    bfloat16, or a `QuantizedTensor`, whose result has the module's dtype.
    """

    # Holds only the module's device and dtype, also while there are no weights.
    device_anchor: Tensor

    def __init__(
        self,
        fused_weights: Sequence[FusedWeight],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.fused_weights, self.format = fused_weights, fused_weights[0].format
        self.specs = [spec for weight in fused_weights for spec in weight.specs]
        # False if the checkpoint's config declares 16-bit activations, whatever its tensors are.
        self.quantizes_activations = True
        self.has_native_kernels = False
        self.is_offloaded = False
        anchor = torch.zeros(1, device=device, dtype=dtype)
        self.register_buffer("device_anchor", anchor, persistent=False)
        self._set_buffers({name: None for weight in fused_weights for name in weight.buffer_names})
        _library_patches.install_patches()

    def _set_buffers(self, buffers: Buffers) -> None:
        """Registers `buffers` as non-persistent. accelerate requires that the set of non-persistent
        names excludes buffers that are None."""
        self._buffers.update(buffers)
        self._non_persistent_buffers_set -= buffers.keys()
        self._non_persistent_buffers_set |= {name for name, t in buffers.items() if t is not None}

    def extra_repr(self) -> str:
        return "; ".join(map(repr, self.fused_weights))

    @property
    def layout(self) -> CheckpointLayout | None:
        """The checkpoint layout of the weights, or None until the module has weights."""
        return self.fused_weights[0].layout

    @property
    def nbytes(self) -> int:
        """The size of the weights and biases on the module's device, in bytes."""
        return sum(buffer.nbytes for buffer in self.buffers())

    def get_own_specs(self) -> Sequence[LinearSpec]:
        """Returns the layers that this module saves itself, and not through a `FusedLinear`."""
        return self.specs

    def get_claimed_keys(self, prefix: str, layout: CheckpointLayout) -> list[str]:
        """Returns the names in a checkpoint that belong to this module, if they are there."""
        names = _stored_layer.get_possible_names(layout)
        return [prefix + spec.prefix + name for spec in self.specs for name in names]

    def load(self, tensors: Mapping[str, Tensor], prefix: str, layout: CheckpointLayout) -> None:
        """Loads the weights under `prefix`. Invalid `tensors` raise before the module changes."""
        anchor = self.device_anchor
        if anchor.is_meta:
            raise ArgumentError("the module must not be on the meta device. Call to_empty first")
        assembled = [w.assemble_data(tensors, prefix, layout, anchor) for w in self.fused_weights]
        for weight, data in zip(self.fused_weights, assembled, strict=True):
            self._set_buffers(weight.fill_buffers(self._buffers, data))
        self.has_native_kernels = variants.init(anchor.device)

    def quantize(
        self: Module,
        tensors: Mapping[str, Tensor],
        *,
        prefix: str = "",
        compressed_tensors: bool = False,
        global_scale: Tensor | None = None,
        unify_partial_blocks: bool = False,
    ) -> Module:
        """Rounds the `state_dict` of the same module in floats to the nearest codes.

        `compressed_tensors` chooses that library's layout over ModelOpt's or DeepSeek's.
        `global_scale` replaces the one that fits the largest magnitude of each NVFP4 weight.
        `unify_partial_blocks` gives one scale to the FP8 blocks that transformers would confuse.
        """
        layout = get_checkpoint_layout(self.format, compressed_tensors)
        device = self.device_anchor.device
        scale = None if global_scale is None else global_scale.to(device)
        stored: dict[str, Tensor] = {}
        for weight, group in ((w, group) for w in self.fused_weights for group in w.groups):
            weights = [_read_float_weight(tensors, prefix, spec).to(device) for spec in group]
            layers = _stored_layer.quantize_layers(weights, layout, scale)
            if unify_partial_blocks and layout == BLOCK_FP8:
                _stored_layer.unify_partial_blocks(layers, weights, weight.stacked and weight.gated)
            for spec, layer in zip(group, layers, strict=True):
                layer_prefix = prefix + spec.prefix
                stored |= {layer_prefix + name: tensor for name, tensor in layer.items()}
                if layer_prefix + BIAS in tensors:
                    stored[layer_prefix + BIAS] = tensors[layer_prefix + BIAS]
        self.load(stored, prefix, layout)
        return self

    def export_layers(self, specs: Sequence[LinearSpec]) -> list[_stored_layer.Layer]:
        """Returns the tensors of these layers, which are in the order of `self.specs`."""
        selected, layers = set(specs), []
        for weight in self.fused_weights:
            if indices := [index for index, spec in enumerate(weight.specs) if spec in selected]:
                layers += weight.export_layers(self._buffers, indices)
        return layers

    def load_layers(
        self, state: dict[str, Tensor], prefixes: Mapping[LinearSpec, str], *arguments: Any
    ) -> None:
        """Removes the layers under `prefixes` from `state` and loads them. A layer that has no
        tensor there is reported as missing, and keeps its weight.

        `arguments` are those of `_load_from_state_dict` after the prefix.
        """
        _metadata, _strict, missing, _unexpected, errors = arguments
        layouts = {
            spec: detect_checkpoint_layout(state, self.format, path)
            for spec, path in prefixes.items()
        }
        given = {}
        for spec, path in prefixes.items():
            names = _stored_layer.get_possible_names(layouts[spec])
            if layer := {name: state.pop(path + name) for name in names if path + name in state}:
                given[spec] = layer
            else:
                missing.append(path + (self.layout or layouts[spec]).codes)
        if not given:
            return
        first = next(iter(given))
        others = [spec for spec in self.specs if spec not in given]
        layers = given | dict(zip(others, self.export_layers(others), strict=True))
        prefix = prefixes[first].removesuffix(first.prefix)
        tensors = {prefix + s.prefix + n: t for s in layers for n, t in layers[s].items()}
        try:
            self.load(tensors, prefix, layouts[first])
        except ArgumentError as error:
            errors.append(str(error))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        specs = self.get_own_specs()
        for spec, layer in zip(specs, self.export_layers(specs), strict=True):
            destination.update({prefix + spec.prefix + name: t for name, t in layer.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """`state` is PyTorch's copy. The tensors that stay in it count as unexpected."""
        self.load_layers(state, {s: prefix + s.prefix for s in self.get_own_specs()}, *arguments)
        super()._load_from_state_dict(state, prefix, *arguments)

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        """Applies `fn` to the biases. The other tensors only follow its device."""
        device, moved = fn(self.device_anchor).device, {}
        if self.layout is not None:
            moved = self._copy_buffers(device)
            for weight in self.fused_weights:
                del moved[weight.bias_name]
        originals = {name: self._buffers[name] for name in moved}
        self._buffers.update(dict.fromkeys(moved))
        try:
            nn.Module._apply(self, fn, recurse)
            originals = moved
        finally:
            self._set_buffers(originals)
        self.has_native_kernels = self.layout is not None and variants.init(device)
        return self

    def _copy_buffers(self, device: torch.device) -> Buffers:
        """Returns the weights' buffers on `device`, in the layout that its kernels read. Those
        that already are so are not copied."""
        buffers: Buffers = {}
        for weight in self.fused_weights:
            for name in weight.buffer_names[3:]:
                buffers[name] = None if (t := self._buffers[name]) is None else t.to(device)
            buffers |= weight.make_buffers(weight.get_view(self._buffers)._prepare_for(device))
        return buffers

    def get_buffers(self, x: Tensor | QuantizedTensor) -> Buffers:
        """Returns the buffers for a call on `x`. Offloading makes them temporary copies: accelerate
        leaves them on the CPU, and diffusers moves their bytes without repacking them."""
        buffers = self._buffers
        if self.is_offloaded:
            return self._copy_buffers(x.device)
        if self.format == "nvfp4":
            weight = self.fused_weights[0]
            codes = buffers[weight.codes_name]
            if codes is not None and codes.is_cuda != (buffers[weight.scales_name] is None):
                return self._copy_buffers(codes.device)
        return buffers

    def __setattr__(self, name: str, value: Any) -> None:
        """accelerate offloads only the tensors of a `state_dict`, and moves other buffers to the
        execution device. So a module that gets its offloading hook takes the weights back."""
        super().__setattr__(name, value)
        if name == "_hf_hook" and self.layout is not None:
            hooks = _overrides.get_device_hooks(self)
            self.is_offloaded = any(getattr(hook, "offload", False) for hook in hooks)
            device = torch.device("cpu") if self.is_offloaded else self.device_anchor.device
            self._set_buffers(self._copy_buffers(device))
        elif name == "_diffusers_hook":
            # diffusers' prefetching onloads a module once per step, even if it is called again.
            self.is_offloaded = True

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook":
            self.is_offloaded = False

    def __getstate__(self) -> dict[str, Any]:
        """Holds each weight as a `QuantizedWeight`, which is pickled in the public layout."""
        state, buffers = nn.Module.__getstate__(self), self._buffers.copy()
        weights = [] if self.layout is None else self.fused_weights
        views = [weight.get_view(buffers) for weight in weights]
        buffers.update({name: None for weight in weights for name in weight.buffer_names[:3]})
        return {**state, "_buffers": buffers, "_views": views}

    def __setstate__(self, state: dict[str, Any]) -> None:
        views = state.pop("_views")
        nn.Module.__setstate__(self, state)
        for weight, view in zip(self.fused_weights, views, strict=False):
            self._set_buffers(weight.make_buffers(view))
            # `map_location` moves these too.
            weight.extra_tensors = [
                {n: t.cpu() for n, t in e.items()} for e in weight.extra_tensors
            ]
            self.has_native_kernels = variants.init(view.device)
        _library_patches.install_patches()

    def get_weight(self, weight: FusedWeight) -> QuantizedWeight | None:
        """Returns a view of one of `fused_weights`, or None if there are no weights yet."""
        if weight.layout is None:
            return None
        view = weight.get_view(self._buffers)
        view.dtype = self.device_anchor.dtype
        return view


def _read_float_weight(tensors: Mapping[str, Tensor], prefix: str, spec: LinearSpec) -> Tensor:
    key, shape = f"{prefix}{spec.prefix}weight", (spec.out_features, spec.in_features)
    if key not in tensors:
        raise ArgumentError(f"{key} is missing")
    weight = tensors[key].detach()
    if weight.shape != shape:
        raise ArgumentError(f"{key} must have the shape {shape}, got {tuple(weight.shape)}")
    require_storage(key, weight)
    if not weight.isfinite().all():
        raise ArgumentError(f"{key} must be finite, got {weight[~weight.isfinite()][0]}")
    return weight
