"""Plans which submodules of a model are replaced by which quantized modules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from .._weight_storage import BLOCK
from ..errors import ArgumentError
from ..nn import _overrides, _qkv_linear, feed_forward
from ..nn._qkv_linear import QKVLinear
from ..nn._stored_layer import LinearSpec
from ..nn.experts import Experts
from ..nn.feed_forward import FeedForward
from ..nn.linear import Linear
from ..nn.packed_module import PackedModule, are_sizes_supported
from . import _module_matching


@dataclass(frozen=True)
class Replacement:
    """A planned replacement of `old` by `new`, which has no weights yet.

    A `QKVLinear` replaces only the query, key and value layers of `old`.
    """

    parent: nn.Module
    prefix: str  # The prefix of the tensor names of `old`
    old: nn.Module
    new: PackedModule

    @property
    def layer_prefixes(self) -> list[str]:
        """The prefixes that match the tensors of `new`, and no others."""
        if isinstance(self.new, Experts):
            return [self.prefix]
        return [self.prefix + spec.prefix for spec in self.new.specs]

    def get_float_tensors(self) -> dict[str, Tensor]:
        is_stacked = isinstance(self.new, Experts)
        tensors = (
            _module_matching.get_stacked_tensors(self.old) if is_stacked else self.old.state_dict()
        )
        return {self.prefix + name: tensor for name, tensor in tensors.items()}

    def apply(self) -> None:
        self.new.train(self.old.training)
        if isinstance(self.new, QKVLinear):
            self.new.attach_to(self.old)
        else:
            self.parent.add_module(self.prefix.split(".")[-2], self.new)
            for hook in _overrides.get_device_hooks(self.old):
                import_module("accelerate.hooks").add_hook_to_module(self.new, hook, append=True)


@dataclass(frozen=True)
class ReplacementPlanner:
    """Plans the replacements in a model.

    A layer is identified by its tensor prefix, such as `"layers.0.mlp.experts.7.w1."`.
    """

    format: str
    is_selected: Callable[[str], bool]
    can_fuse: Callable[[PackedModule, str], bool] = lambda *_: True
    get_expert_names: Callable[[str], Sequence[str]] = lambda _: feed_forward.NAMES
    make_experts: Callable[..., Experts] = Experts

    def plan_replacements(self, parent: nn.Module, path: str = "") -> Iterator[Replacement]:
        """Yields the replacements under `parent`, preferring fused blocks to single layers."""
        fused_names: Sequence[str] = ()
        if (qkv_linear := self._make_qkv_linear(parent, path)) is not None:
            yield Replacement(parent, path, parent, qkv_linear)
            fused_names = _qkv_linear.NAMES
        for name, old in parent.named_children():
            prefix = f"{path}{name}."
            if name in fused_names or isinstance(old, PackedModule):
                continue
            factories = (self._make_linear, self._make_feed_forward, self._make_experts_module)
            new = next(filter(None, (factory(old, prefix) for factory in factories)), None)
            if new is not None:
                yield Replacement(parent, prefix, old, new)
            else:
                yield from self.plan_replacements(old, prefix)

    def _get_module_options(self, like: Any) -> dict[str, Any]:
        return {"format": self.format, "device": like.device, "dtype": like.dtype}

    def _is_quantizable(self, layer: Any, prefix: str) -> bool:
        """Checks exact types: a subclass of `Linear` or of its weight may behave differently."""
        is_standard = type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, Tensor)
        is_standard = is_standard and _overrides.is_replaceable(layer)
        return is_standard and self.is_selected(prefix) and are_sizes_supported(*layer.weight.shape)

    def _make_linear(self, old: Any, prefix: str) -> PackedModule | None:
        if not self._is_quantizable(old, prefix):
            return None
        n, k = old.weight.shape
        return Linear(k, n, old.bias is not None, **self._get_module_options(old.weight))

    def _make_qkv_linear(self, attention: nn.Module, prefix: str) -> PackedModule | None:
        layers: dict[str, Any] = {
            name: getattr(attention, name, None) for name in _qkv_linear.NAMES
        }
        if not _qkv_linear.can_share_input(attention) or not all(
            self._is_quantizable(layer, f"{prefix}{name}.") for name, layer in layers.items()
        ):
            return None
        specs = [
            LinearSpec(f"{name}.", layer.out_features, layer.in_features, layer.bias is not None)
            for name, layer in layers.items()
        ]
        splits_scale_block = any(spec.out_features % BLOCK for spec in specs[:-1])
        if len({(spec.in_features, spec.has_bias) for spec in specs}) > 1 or (
            self.format == "fp8_block" and splits_scale_block
        ):
            return None
        new = QKVLinear(specs, **self._get_module_options(layers["q_proj"].weight))
        return new if self.can_fuse(new, prefix) else None

    def _make_feed_forward(self, old: Any, prefix: str) -> PackedModule | None:
        names = _module_matching.get_feed_forward_layers(old)
        if not names or not all(
            self._is_quantizable(getattr(old, n), f"{prefix}{n}.") for n in names
        ):
            return None
        if not _overrides.is_replaceable(old):
            return None
        gated, down = len(names) == 3, old.down_proj
        if (activation := _module_matching.detect_feed_forward_activation(old, gated)) is None:
            return None
        new = FeedForward(
            *down.weight.shape,
            activation=activation,
            gated=gated,
            bias=down.bias is not None,
            **self._get_module_options(down.weight),
        )
        return new if self.can_fuse(new, prefix) else None

    def _make_experts_module(self, old: Any, prefix: str) -> PackedModule | None:
        if not _module_matching.is_experts_module(old) or not self.is_selected(prefix):
            return None
        if not (_overrides.is_replaceable(old) and _module_matching.has_standard_forward(old)):
            return None
        expert_count, *sizes = (old.down_proj.mT if old.is_transposed else old.down_proj).shape
        if not are_sizes_supported(*sizes):
            raise ArgumentError(
                f"{prefix[:-1]} must have sizes that are multiples of 16, got {sizes}"
            )
        if (activation_and_limit := _module_matching.detect_experts_activation(old)) is None:
            raise ArgumentError(
                f"{prefix[:-1]} must be experts with an activation that bitlane.moe has, and "
                f"nothing else, got {type(old).__name__}"
            )
        return self.make_experts(
            expert_count,
            *sizes,
            activation=activation_and_limit[0],
            limit=activation_and_limit[1],
            gated=old.has_gate,
            bias=old.has_bias,
            names=self.get_expert_names(prefix),
            **self._get_module_options(old.down_proj),
        )
