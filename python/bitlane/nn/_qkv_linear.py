"""An attention block's query, key and value layers as one GEMM, under their original names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _overrides
from ._forward import run_linear
from ._fused_linear import FusedLinearOwner, load_children
from ._fused_weight import FusedWeight
from ._stored_layer import LinearSpec

NAMES = ("q_proj", "k_proj", "v_proj")


def _has_known_forward(attention: nn.Module) -> bool:
    return type(attention).forward.__module__.startswith("transformers.models.")


def can_share_input(attention: nn.Module) -> bool:
    """Returns whether `attention` is known to pass the same unmodified input to all three layers.

    A write between two calls cannot be detected: an inference tensor has no version counter, and
    `.data` bypasses it. So this holds only for the causal attention of transformers' built-in
    models.
    """
    is_causal = getattr(attention, "is_causal", None) is True
    return (
        is_causal and _has_known_forward(attention) and not _overrides.overrides_forward(attention)
    )


class QKVLinear(FusedLinearOwner):
    """The fused query, key and value projection.

    The layers share one GEMM only within the attention's forward, and only if no other code can run
    between their calls. Otherwise each call repeats the GEMM.
    """

    def __init__(
        self, specs: Sequence[LinearSpec], format: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__([FusedWeight("weight", [specs], format)], device, dtype)
        self.split_sizes = [spec.out_features for spec in specs]
        # None while sharing is disabled. Otherwise the last input, and its outputs that no layer
        # has returned yet. The entry is replaced atomically, so a race between threads only repeats
        # the GEMM.
        self.output_cache: list[tuple[Tensor | None, dict[int, Tensor]] | None] = [None]

    def attach_to(self, attention: nn.Module) -> None:
        attention.add_module("qkv_proj", self)
        self.add_layers(attention)
        _overrides.set_forward(attention, _run_attention)

    def forward(self, x: Tensor) -> Any:
        return run_linear(self, self.fused_weights[0], x).split_with_sizes(self.split_sizes, -1)

    def compute_layer(self, x: Tensor, index: int) -> Any:
        cached = self.output_cache[0]
        if cached is None:
            return self(x)[index].contiguous()
        is_computed = cached[0] is x and index in cached[1]
        results = dict(cached[1] if is_computed else enumerate(self(x)))
        result = results.pop(index)
        self.output_cache[0] = (x if results else None, results)
        return result.contiguous()

    def _make_layer_container(self) -> nn.Module:
        """Returns a parent of only the layers, for saving or loading this module on its own."""
        parent = nn.ModuleDict(self.layers)
        parent.register_load_state_dict_pre_hook(load_children)
        return parent

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and options.get("destination") is None:
            return self._make_layer_container().state_dict(**options)
        return super().state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self._make_layer_container().load_state_dict(*arguments, **options)


def _run_attention(attention: nn.Module, *arguments: Any, **options: Any) -> Any:
    qkv: Any = attention._modules["qkv_proj"]
    if qkv.has_original_layers(attention) and _has_known_forward(attention):
        # Other children, such as a gate or an indexer, may also receive the input.
        siblings = (child for name, child in attention._modules.items() if name not in qkv.layers)
        if not any(
            child is not None and _overrides.is_call_customized(child) for child in siblings
        ):
            qkv.output_cache[0] = (None, {})
    try:
        return type(attention).forward(attention, *arguments, **options)
    finally:
        qkv.output_cache[0] = None
