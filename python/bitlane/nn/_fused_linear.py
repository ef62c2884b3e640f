"""The individual layers of a fused GEMM, as modules under their original names.

Hooks, adapters and module replacements address a layer by name, and these modules are their
targets. The fused path runs only while all of them are unmodified.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from . import _overrides
from ._stored_layer import LinearSpec
from .packed_module import PackedModule

# A state_dict key under a layer's prefix, which marks the layer as already loaded by its parent.
_LOADED_MARKER = "_is_loaded_by_parent"


class FusedLinearOwner(PackedModule):
    """A module that stores the weights of its `FusedLinear` layers."""

    def add_layers(self, parent: nn.Module) -> None:
        """Registers the layers as children of `parent`, which is this module or its parent."""
        self.layers = {
            spec.prefix[:-1]: FusedLinear(self, index) for index, spec in enumerate(self.specs)
        }
        for name, layer in self.layers.items():
            parent.add_module(name, layer.train(self.training))
        parent.register_load_state_dict_pre_hook(load_children)

    def has_original_layers(self, parent: nn.Module) -> bool:
        """Returns whether `parent` still has every layer, without hooks or a forward override."""
        children = parent._modules
        for name, layer in self.layers.items():
            if children.get(name) is not layer or _overrides.is_call_customized(layer):
                return False
        return not _overrides.has_global_forward_hooks()

    def get_own_specs(self) -> Sequence[LinearSpec]:
        return ()

    def compute_layer(self, x: Tensor, index: int) -> Any:
        """Returns the output of the layer `self.specs[index]` for the input `x`."""
        raise NotImplementedError


class FusedLinear(nn.Module):
    def __init__(self, owner: FusedLinearOwner, index: int) -> None:
        super().__init__()
        self.__dict__["owner"] = owner  # This bypasses the registration as a child module.
        self.index, self.spec = index, owner.specs[index]
        self.in_features, self.out_features = self.spec.in_features, self.spec.out_features

    owner: FusedLinearOwner

    def extra_repr(self) -> str:
        return f"{self.owner.format}, {(self.out_features, self.in_features)}"

    def forward(self, x: Tensor) -> Any:
        return self.owner.compute_layer(x, self.index)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        (layer,) = self.owner.export_layers([self.spec])
        destination.update({prefix + name: tensor for name, tensor in layer.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        if not state.pop(prefix + _LOADED_MARKER, False):
            self.owner.load_layers(state, {self.spec: prefix}, *arguments)
        super()._load_from_state_dict(state, prefix, *arguments)


def load_children(parent: nn.Module, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
    """Loads the layers of each owner together, because they share a global scale."""
    prefixes: dict[FusedLinearOwner, dict[LinearSpec, str]] = {}
    for name, child in parent.named_children():
        if isinstance(child, FusedLinear):
            prefixes.setdefault(child.owner, {})[child.spec] = f"{prefix}{name}."
            state[f"{prefix}{name}.{_LOADED_MARKER}"] = True
    for owner, owner_prefixes in prefixes.items():
        owner.load_layers(state, owner_prefixes, *arguments)


def find_quantized_layers(model: nn.Module) -> dict[str, tuple[PackedModule, LinearSpec]]:
    """Returns each quantized layer in use, by the prefix of its keys in `model.state_dict()`."""
    layers: dict[str, tuple[PackedModule, LinearSpec]] = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, PackedModule):
            layers |= {prefix + spec.prefix: (module, spec) for spec in module.get_own_specs()}
        elif isinstance(module, FusedLinear):
            layers[prefix] = (module.owner, module.spec)
    return layers
