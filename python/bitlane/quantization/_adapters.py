"""Support for PEFT adapters, added before or after the model is quantized."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..errors import ArgumentError
from ..nn.experts import Experts

BASE_LAYER_NAME = "base_layer"  # The name of the original layer in an adapter's wrapper


def check_targets(config: Any, layers: Mapping[str, tuple[nn.Module, Any]]) -> None:
    """Raises if the adapter `config` targets one of the quantized `layers`, keyed by prefix."""
    parameter_names = {}
    for prefix, (module, spec) in layers.items():
        parameter_names[prefix[:-1]] = f"{prefix}weight"
        if isinstance(module, Experts):
            path = prefix.removesuffix(spec.prefix)
            stacked_names = ("gate_up_proj", "up_proj", "down_proj")
            parameter_names |= {path + name: path + name for name in stacked_names}
    matches_module = sys.modules["peft.tuners.tuners_utils"].check_target_module_exists
    targets = getattr(config, "target_modules", None)
    suffixes = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    for name, parameter in parameter_names.items():
        if name.endswith(f".{BASE_LAYER_NAME}"):  # A second adapter reuses the existing wrapper.
            continue
        if (
            targets == "all-linear"
            or (targets and matches_module(config, name))
            or f".{parameter}".endswith(suffixes)
        ):
            raise ArgumentError(
                f"an adapter must not target a quantized layer, got {name}. Add the adapter before "
                "quantize_model, or leave its targets unquantized with skip"
            )


def find_adapter_modules(model: nn.Module) -> tuple[set[str], set[str]]:
    """Returns the names of the adapter modules, and of the base layers that must stay unquantized.

    A base layer must stay unquantized if its adapter may read its weight. Only standard LoRA is
    known not to.
    """
    adapters, wrapped_layers = set(), set()
    for name, module in model.named_modules():
        if not hasattr(type(module), "adapter_layer_names"):
            continue
        adapters |= {f"{name}.{child}" for child in module._modules if child != BASE_LAYER_NAME}
        is_lora = (type(module).__module__, type(module).__name__) == (
            "peft.tuners.lora.layer",
            "Linear",
        )
        if not is_lora or getattr(module, "lora_variant", None):
            wrapped_layers.add(f"{name}.{BASE_LAYER_NAME}")
    return adapters, wrapped_layers
