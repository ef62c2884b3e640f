"""The steps of `quantize_model` that are specific to transformers models."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import ArgumentError
from ..nn._fused_linear import find_quantized_layers
from ..nn.feed_forward import NAMES
from . import _names, _saving
from ._quantizer import Quantizer

_TOWER_CONFIGS = ("vision_config", "audio_config")
# Matches the multimodal towers that have no config of their own, and the projectors after them.
_TOWER_NAME = re.compile(r"visual|vision|audio|projector|connector|aligner|modality_projection")


def _find_outermost_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _find_outermost_models(child, f"{prefix}{name}.")


def find_excluded_modules(root: nn.Module) -> set[str]:
    """Returns the names of the output layers, and of the towers that engines build unquantized."""
    excluded = set()
    for prefix, model in _find_outermost_models(root):
        if getattr(model.config, "quantization_config", None):
            raise ArgumentError(
                "model must not be quantized yet, got one with a quantization_config"
            )
        modules = dict(model.named_modules())
        heads = [
            m.get_output_embeddings() for m in modules.values() if isinstance(m, PreTrainedModel)
        ]
        towers = [
            tower
            for module in modules.values()
            for key in _TOWER_CONFIGS
            if (tower := getattr(getattr(module, "config", None), key, None)) is not None
        ]
        for name, module in modules.items():
            is_tower = any(getattr(module, "config", None) is tower for tower in towers)
            if is_tower or module in heads or (towers and _TOWER_NAME.search(name)):
                excluded.add(prefix + name)
    return excluded


def make_expert_name_lookup(root: nn.Module) -> Callable[[str], Sequence[str]]:
    """Returns a function that maps an expert module's prefix to the names of an expert's layers."""
    models, get_names = dict(_find_outermost_models(root)), cache(_names.get_expert_names)
    return lambda path: next((get_names(m) for p, m in models.items() if path.startswith(p)), NAMES)


def attach_quantizers(root: nn.Module) -> None:
    """Attaches a quantizer to each model with quantized layers, as `from_pretrained` would."""
    for _, model in _find_outermost_models(root):
        if layers := find_quantized_layers(model):
            scheme = _saving.describe_model(model, next(iter(layers.values()))[0].layout)
            model.is_quantized, model.quantization_method = True, scheme.quant_method
            model.hf_quantizer = Quantizer(scheme)
            model.hf_quantizer.postprocess_model(model)
