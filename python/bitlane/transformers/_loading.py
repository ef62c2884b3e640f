"""Checkpoint loading: transformers reads the unquantized tensors, and bitlane the others."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.utils import logging

from ..errors import ArgumentError
from ..nn import Experts, PackedModule, _stored_layer
from ..quantization import _exclusions
from ..quantization._checkpoint_layouts import CheckpointLayout
from ..quantization._replacement import ReplacementPlanner
from . import _names
from ._checkpoint import Checkpoint

# Matches the names of a quantized KV cache's parameters.
_CACHE_SCALE = re.compile(r"\.([qkv]|prob)_(scale|zero_point)$|\.[kv]_proj\.[kv]_bias$")

_logger = logging.get_logger("transformers.bitlane")


class CheckpointLoader:
    """Installs quantized modules without weights in a `model` on the meta device, then loads them.

    The tensors' dtypes determine which layers are quantized. The lists of excluded layers in
    configs use several syntaxes, and are often incomplete.
    """

    def __init__(
        self,
        model: Any,
        files: Sequence[str],
        layout: CheckpointLayout,
        make_experts: Callable[..., Experts],
    ) -> None:
        self.model, self.layout = model, layout
        self.tensors = Checkpoint(files, _names.make_key_renamer(model))
        self.quantized_prefixes = self._find_quantized_prefixes()
        names = _names.get_expert_names(model)
        is_quantized = self.quantized_prefixes.__contains__
        planner = ReplacementPlanner(
            layout.format, is_quantized, self._can_fuse, lambda _: names, make_experts
        )
        self.plan = list(planner.plan_replacements(model))
        for replacement in self.plan:
            replacement.apply()
            if not any(True for _ in replacement.parent.buffers(recurse=False)):
                replacement.parent._is_hf_initialized = True  # type: ignore[assignment]
        self._register_cache_scale_buffers()
        self.ignored_patterns = model._keys_to_ignore_on_load_unexpected
        base_prefix = f"{model.base_model_prefix}."
        self._check_unexpected_keys(base_prefix)
        self.expected_metadata = {
            name: (t.shape, t.dtype) for name, t in model.state_dict().items()
        }

        # transformers matches each key against every pattern, so the pattern count must not grow
        # with the layer count.
        layers = (
            layer.removeprefix(base_prefix)
            for replacement in self.plan
            for layer in replacement.layer_prefixes
        )
        layer_patterns = {re.sub(r"\d+", r"\\d+", re.escape(layer)) for layer in layers}
        model._keys_to_ignore_on_load_unexpected = {*(self.ignored_patterns or ()), *layer_patterns}

    def _find_quantized_prefixes(self) -> set[str]:
        """Returns the prefixes of the layers and expert modules that have a quantized tensor."""
        prefixes = set()
        for key in self.tensors:
            path, _, name = key.rpartition(".")
            if (
                self.tensors.is_quantized(key)
                if name == "weight"
                else name in self.layout.weight_names
            ):
                prefixes |= {f"{path}.", re.sub(r"\d+\.\w+\.$", "", f"{path}.")}
        return prefixes

    def _can_fuse(self, module: PackedModule, prefix: str) -> bool:
        weight = module.fused_weights[0]
        layers = [
            _stored_layer.read_layer(self.tensors, prefix, s, self.layout) for s in weight.specs
        ]
        return weight.find_conflicting_tensor(layers, self.layout) is None

    def _register_cache_scale_buffers(self) -> None:
        """Registers the KV cache scales as unused buffers, so that they are saved again."""
        modules = dict(self.model.named_modules())
        names = [name for name in self.tensors if _CACHE_SCALE.search(name)]
        for name in names:
            path, _, buffer_name = name.rpartition(".")
            if path in modules and not hasattr(modules[path], buffer_name):
                placeholder = torch.empty_like(self.tensors[name], device="meta")
                modules[path].register_buffer(buffer_name, placeholder)
        if names:
            _logger.warning(
                f"The checkpoint has scales for a quantized KV cache, such as {names[0]}. They "
                "are not used: the cache stays in the model's dtype."
            )

    def _check_unexpected_keys(self, base_prefix: str) -> None:
        """Rejects checkpoint keys that no module claims.

        transformers would cast quantized codes as if they were values, and drop unknown keys.
        """
        claimed_keys = {
            k
            for replacement in self.plan
            for k in replacement.new.get_claimed_keys(replacement.prefix, self.layout)
        }
        model_state, modules = self.model.state_dict(), dict(self.model.named_modules())
        layers = {layer for replacement in self.plan for layer in replacement.layer_prefixes}
        for name in self.tensors:
            if name in claimed_keys or (
                name in model_state and not model_state[name].is_floating_point()
            ):
                continue
            aliases = (name, name.removeprefix(base_prefix))
            if name not in model_state and any(
                re.search(p, s) for p in self.ignored_patterns or () for s in aliases
            ):
                continue
            if _exclusions.has_any_prefix(name, layers) and name not in model_state:
                raise ArgumentError(f"{name} must be absent: bitlane's layers have no such tensor")
            if self.tensors.is_quantized(name) and not _CACHE_SCALE.search(name):
                owner = _find_owner_module(name, modules)
                # This exempts modules that the model lacks, such as DeepSeek's final draft layer.
                if not isinstance(owner, torch.nn.ModuleList) and owner is not self.model:
                    raise ArgumentError(
                        f"{name} must not be quantized: bitlane quantizes only torch.nn.Linear and "
                        "separately stored experts whose sizes are multiples of 16, and this "
                        f"belongs to a {type(owner).__name__}"
                    )
        if not self.plan:
            raise ArgumentError(
                f"the checkpoint must hold a quantized layer, with {self.layout.weight_names}"
            )

    def load_quantized_weights(self) -> None:
        """Loads the quantized tensors.

        Call it after transformers has loaded the others and moved each module to its device.
        """
        self.model._keys_to_ignore_on_load_unexpected = self.ignored_patterns
        self._check_unquantized_tensors()
        for replacement in logging.tqdm(self.plan, desc="Loading quantized weights"):
            replacement.new.load(self.tensors, replacement.prefix, self.layout)

    def _check_unquantized_tensors(self) -> None:
        """Rejects missing and misshapen tensors.

        For a quantized model, transformers initializes missing tensors randomly, and version 5.17
        checks no shapes.
        """
        optional_patterns = self.model._keys_to_ignore_on_load_missing or ()
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            shape, dtype = self.expected_metadata[name]
            was_read = getattr(tensor, "_is_hf_initialized", False) and not tensor.is_meta
            if not was_read and not any(re.search(pattern, name) for pattern in optional_patterns):
                raise ArgumentError(f"{name} is missing")
            if tensor.shape != shape:
                raise ArgumentError(
                    f"{name} must have the shape {tuple(shape)}, got {tuple(tensor.shape)}"
                )
            if tensor.dtype not in (dtype, torch.float32):  # A renamed tensor is not cast.
                tensor.data = tensor.data.to(dtype)


def _find_owner_module(name: str, modules: dict[str, torch.nn.Module]) -> torch.nn.Module:
    while name not in modules:
        name = name.rpartition(".")[0]
    return modules[name]
