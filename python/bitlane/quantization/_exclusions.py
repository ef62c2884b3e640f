"""Finds the modules of a model that are excluded from quantization."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Container, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..errors import ArgumentError

# A router is small, and its quantization errors change which experts are selected.
_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
# The attributes in which transformers and diffusers list the layers that overflow in 16 bits.
_FP32_LIST_ATTRIBUTES = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_NON_GEMM_MODULES = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd)


def match_skip_patterns(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    names = [name for name, _ in model.named_modules()]
    matched_names = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise ArgumentError(f"skip must match a module's full name, got {pattern!r}")
        matched_names |= matches
    return matched_names


def find_sensitive_modules(model: nn.Module) -> set[str]:
    """Returns the names of routers, modules with tied weights and modules kept in fp32."""
    parameters = list(model.named_parameters(remove_duplicate=False))
    use_counts = Counter(id(parameter) for _, parameter in parameters)
    names = {
        name.rpartition(".")[0] for name, parameter in parameters if use_counts[id(parameter)] > 1
    }
    modules = dict(model.named_modules())
    fp32_names = {
        n
        for m in modules.values()
        for key in _FP32_LIST_ATTRIBUTES
        for n in getattr(m, key, None) or ()
    }
    for path, module in modules.items():
        children = dict(module.named_children())
        if "experts" in children:
            names |= {f"{path}.{name}".lstrip(".") for name in _ROUTER_NAMES & children.keys()}
        if any(f".{name}." in f".{path}." for name in fp32_names):
            names.add(path)
    return names


def has_any_prefix(name: str, prefixes: Container[str]) -> bool:
    """Returns whether `name` starts with one of `prefixes`, each of which ends in a dot."""
    return any(name[: dot.end()] in prefixes for dot in re.finditer(r"\.", name))


def warn_of_unquantized_layers(model: nn.Module, is_unhandled: Callable[[str], bool]) -> None:
    """Warns about unexpectedly unquantized matrices, whose names satisfy `is_unhandled`."""
    descriptions = [
        f"{name} {tuple(tensor.shape)}, of a {type(owner).__name__}"
        for name, tensor in model.named_parameters()
        if tensor.dim() > 1
        and is_unhandled(name)
        and re.search(r"expert|(weight|proj)\w*$", name)
        and not isinstance(owner := model.get_submodule(name.rpartition(".")[0]), _NON_GEMM_MODULES)
    ]
    if descriptions:
        warnings.warn(
            f"{len(descriptions)} weights stay unquantized. The first is {descriptions[0]}. "
            "bitlane quantizes torch.nn.Linear and transformers' experts whose sizes are multiples "
            "of 16, and that have no hooks, overridden forward or adapter that reads the weight",
            stacklevel=4,
        )
