"""Maps between transformers' tensor names and the keys in a model's checkpoints."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ..nn.feed_forward import NAMES


def find_stacked_layer_names(model: Any) -> tuple[str, ...]:
    """Returns the names of the expert layers that transformers stacks when it loads `model`."""
    converters = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightConverter)]
    converters.sort(key=lambda t: any("down_proj" in target for target in t.target_patterns))
    names = [
        match[1]
        for converter in converters
        for pattern in converter.source_patterns
        if (match := re.search(r"experts\.\*\.(\w+)\.weight", pattern))
    ]
    return tuple(dict.fromkeys(names))


def get_expert_names(model: Any) -> Sequence[str]:
    """Returns the names of an expert's gate, up and down layers (Mixtral: `w1`, `w3`, `w2`)."""
    return find_stacked_layer_names(model) or NAMES


def make_key_renamer(model: Any) -> Callable[[str], str]:
    """Returns a function that maps a checkpoint key to the tensor name in `model`.

    The experts stay separate, whereas transformers would also stack them.
    """
    renamings = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightRenaming)]
    children, base = dict(model.named_children()), model.base_model_prefix
    modules = {name for name, _ in model.named_modules()}

    def rename(key: str) -> str:
        name: str = rename_source_key(key, renamings, [])[0]
        if key.rpartition(".")[0] in modules and name.rpartition(".")[0] not in modules:
            return key
        if name.partition(".")[0] in children:
            return name
        # A base model can load the checkpoint of a model with a head, and vice versa.
        return f"{base}.{name}" if base in children else name.removeprefix(f"{base}.")

    return rename


def _get_conversions(model: Any) -> list[Any]:
    """Returns the weight conversions of `model` that `save_pretrained` reverts."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        all_conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [t for t in all_conversions if not isinstance(t, PrefixChange)]
    return list(conversions)


def get_checkpoint_module_names(model: Any, modules: Sequence[str]) -> list[str]:
    """Returns the names under which `save_pretrained` will save `modules`."""
    conversions = _get_conversions(model)
    renamings = [t.reverse_transform() for t in conversions[::-1] if isinstance(t, WeightRenaming)]
    keys = [rename_source_key(f"{name}.weight", renamings, [])[0] for name in modules]
    return [key.removesuffix(".weight") for key in keys]


def get_safe_conversions(model: Any, layers: Sequence[str]) -> list[Any]:
    """Returns the conversions that `save_pretrained` can safely revert.

    A conversion that would concatenate or permute one of the quantized `layers` is omitted, because
    it would separate codes from their scales.
    """
    keys = {re.sub(r"\.\d+\.", ".0.", layer): f"{layer}weight" for layer in layers}.values()

    def matches_quantized_layer(conversion: Any) -> bool:
        reverse = [conversion.reverse_transform()]
        return any(rename_source_key(key, [], reverse)[1] for key in keys)

    return [
        t
        for t in _get_conversions(model)
        if not (isinstance(t, WeightConverter) and matches_quantized_layer(t))
    ]
