"""Detects what another library's module computes, by running it on a test input.

Attributes are not sufficient: models apply clamps, multipliers and offsets inside `forward`.
"""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.feed_forward import ACTIVATION_FUNCTIONS, NAMES

_LIMIT_NAMES = ("limit", "swiglu_limit")


def _make_test_inputs() -> tuple[Tensor, Tensor]:
    """Returns gate and up, `(2, 3, 16)`, with magnitudes from 0.01 to 1000 and all sign pairs."""
    values = torch.logspace(-2, 3, 48, dtype=torch.float64, device="cpu")
    gate = torch.cat([values, -values])
    up = gate[torch.arange(96, device="cpu") * 37 % 96]
    return gate.view(2, 3, 16), up.view(2, 3, 16)


def _is_close(actual: object, expected: Tensor) -> bool:
    return (
        isinstance(actual, Tensor)
        and actual.shape == expected.shape
        and torch.allclose(actual.double(), expected, rtol=1e-5, atol=1e-6)
    )


def get_feed_forward_layers(module: nn.Module) -> list[str]:
    """Returns the linear layers' names if `module` is a feed-forward block with no other state."""
    names = [name for name in NAMES if type(getattr(module, name, None)) is nn.Linear]
    if names not in ([*NAMES], [*NAMES[1:]]):
        return []
    *up_layers, down = layers = [getattr(module, name) for name in names]
    tensors = [*module.named_parameters(), *module.named_buffers()]
    is_supported = (
        all(key.partition(".")[0] in names for key, _ in tensors)
        and all(layer.weight.shape == down.weight.shape[::-1] for layer in up_layers)
        and len({layer.bias is None for layer in layers}) == 1
        and len(inspect.signature(module.forward).parameters) == 1
    )
    return names if is_supported else []


def detect_feed_forward_activation(module: nn.Module, gated: bool) -> str | None:
    """Returns the activation with which `FeedForward` matches `module`, or None."""
    x, _ = _make_test_inputs()
    stub_layers: dict[str, Any] = {
        "gate_proj": lambda x: x.flip(-1) / 2,
        "up_proj": lambda x: x.roll(1, 0).roll(5, -1) * 0.7,
        "down_proj": lambda x: x.roll(1, -1) * -3,
    }
    stubbed_module = copy.copy(module)
    stubbed_module._modules = module._modules | stub_layers
    try:
        actual = type(module).forward(stubbed_module, x.clone())
    except Exception:  # The forward needs more than the stub layers provide.
        return None
    gate, up, down = stub_layers.values()
    for name, function in ACTIVATION_FUNCTIONS.items():
        if _is_close(actual, down(function(gate(x)) * up(x) if gated else function(up(x)))):
            return name
    return None


def is_experts_module(module: nn.Module) -> bool:
    """Returns whether `module` contains stacked experts with transformers' common interface."""
    return hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")


def has_standard_forward(experts: nn.Module) -> bool:
    """Returns whether `experts` uses transformers' common forward, and not a subclass's."""
    namespace = getattr(type(experts).forward, "__globals__", {})
    return str(namespace.get("__name__")).startswith("transformers.")


def detect_experts_activation(module: Any) -> tuple[str, float | None] | None:
    """Returns the activation and limit with which `Experts` matches `module`, or None."""
    expected_names = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    if {
        name.removesuffix("_bias") for name, _ in module.named_parameters()
    } != expected_names or getattr(module, "has_post_expert_norm", False):
        return None
    gate, up = (values.flatten(0, 1) for values in _make_test_inputs())
    if not module.has_gate:
        return (
            ("relu2", None)
            if _is_close(module.act_fn(up), ACTIVATION_FUNCTIONS["relu2"](up))
            else None
        )
    pairs = torch.stack([gate, up], -2 if module.is_concatenated else -1)
    actual = module._apply_gate(pairs.flatten(-2))
    for limit in (None, *(getattr(module, name, None) for name in _LIMIT_NAMES)):
        bound = math.inf if limit is None else float(limit)
        clamped_gate, clamped_up = gate.clamp(max=bound), up.clamp(-bound, bound)
        expected = {
            name: function(clamped_gate) * clamped_up
            for name, function in ACTIVATION_FUNCTIONS.items()
        }
        expected["swiglu_oai"] = (
            clamped_gate * torch.sigmoid(1.702 * clamped_gate) * (clamped_up + 1)
        )
        for name, values in expected.items():
            if _is_close(actual, values):
                return name, None if limit is None else bound
    return None


def get_stacked_tensors(module: Any) -> dict[str, Tensor]:
    """Returns the parameters of the experts `module` in the layout of `Experts.quantize`."""
    tensors = {}
    for name, tensor in module.state_dict().items():
        if module.is_transposed and tensor.dim() == 3:
            tensor = tensor.mT
        if not module.is_concatenated and name.startswith("gate_up_proj"):
            tensor = torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)
        tensors[name] = tensor
    return tensors
