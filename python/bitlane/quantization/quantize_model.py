"""Quantization of a whole model."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._weight_storage import require_storage
from ..distributed import get_experts_factory
from ..errors import ArgumentError
from ..nn import Experts, Linear, _library_patches
from ..nn._fused_linear import find_quantized_layers
from . import _adapters, _exclusions, _shared_scales
from ._checkpoint_layouts import get_checkpoint_layout
from ._replacement import Replacement, ReplacementPlanner

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Sequence[str] = (),
    compressed_tensors: bool = False,
    device: torch.device | str | None = None,
    expert_group: "torch.distributed.ProcessGroup | None" = None,
) -> Model:
    """Replaces linear layers, feed-forward blocks and experts with `bitlane.nn` modules, in place.

    Weights are rounded to the nearest codes, one module at a time. Routers, tied weights, layers
    that the model keeps in fp32, PEFT adapters, and a transformers model's output layer and vision
    and audio towers stay unquantized. So do unsupported layers, with a warning. A transformers
    model is ready for `save_pretrained` afterwards.

    Args:
        format: `"nvfp4"` or `"fp8_block"`.
        skip: the names of modules to exclude, with their submodules. `*` matches any text.
        compressed_tensors: whether to save in that library's layout, not ModelOpt's or DeepSeek's.
        device: the target device. Each module is quantized there, so only the quantized model has
            to fit in its memory.
        expert_group: a process group, whose ranks each keep a shard of the experts.
    """
    get_checkpoint_layout(format)
    integration = _import_transformers_integration(model)
    adapters, wrapped_layers = _adapters.find_adapter_modules(model)
    excluded_names = (
        _exclusions.match_skip_patterns(model, skip)
        | _exclusions.find_sensitive_modules(model)
        | adapters
    )
    options = {}
    if integration is not None:
        excluded_names |= integration.find_excluded_modules(model)
        options = {"get_expert_names": integration.make_expert_name_lookup(model)}
    excluded_prefixes = {f"{name}." for name in excluded_names}
    unselected_prefixes = excluded_prefixes | {f"{name}." for name in wrapped_layers}
    planner = ReplacementPlanner(
        format,
        lambda layer: not _exclusions.has_any_prefix(layer, unselected_prefixes),
        make_experts=get_experts_factory(expert_group),
        **options,
    )
    groups = _group_by_global_scale(planner.plan_replacements(model))
    _check_plan(
        model,
        [replacement for group in groups for replacement in group],
        excluded_prefixes,
        expert_group,
    )
    quantize_options = {
        "compressed_tensors": compressed_tensors,
        "unify_partial_blocks": bool(integration),
    }

    try:
        while groups:  # Removing a group releases its unquantized weights.
            _replace_group(groups.pop(0), device, quantize_options)
    finally:
        _disable_encoder_fast_path(model)
        _disable_unknown_save_methods(model)
    if integration is not None:
        integration.attach_quantizers(model)
    return model.to(device)


def _import_transformers_integration(model: nn.Module) -> Any:
    """Returns the transformers integration, or None if `model` contains no `PreTrainedModel`."""
    base_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not any(isinstance(module, base_class) for module in model.modules()):
        return None
    return importlib.import_module("..transformers._models", __package__)


def _group_by_global_scale(plan: Iterable[Replacement]) -> list[list[Replacement]]:
    """Groups the single layers that engines fuse. A fused module shares its scales internally."""
    groups: dict[str, list[Replacement]] = {}
    for replacement in plan:
        is_layer = isinstance(replacement.new, Linear)
        name = _shared_scales.get_group_name(replacement.prefix) if is_layer else replacement.prefix
        groups.setdefault(name, []).append(replacement)
    return list(groups.values())


def _check_plan(
    model: nn.Module, plan: Sequence[Replacement], excluded_prefixes: set[str], expert_group: object
) -> None:
    if not plan:
        raise ArgumentError(
            "model must hold a torch.nn.Linear or experts to quantize (subclasses and modules with "
            f"hooks do not count), got {type(model).__name__}"
        )
    if expert_group is not None and not any(
        isinstance(replacement.new, Experts) for replacement in plan
    ):
        raise ArgumentError("expert_group must be None, for a model with no experts to quantize")
    quantized_prefixes = {layer for replacement in plan for layer in replacement.layer_prefixes}
    handled_prefixes = quantized_prefixes | excluded_prefixes
    _exclusions.warn_of_unquantized_layers(
        model, lambda name: not _exclusions.has_any_prefix(name, handled_prefixes)
    )
    for name, tensor in model.named_parameters():
        if not _exclusions.has_any_prefix(name, quantized_prefixes):
            continue
        if tensor.is_meta:
            raise ArgumentError(
                f"{name} must hold values, got a tensor on the meta device. Quantize a model "
                "after loading it and before offloading it"
            )
        require_storage(name, tensor)
        if not tensor.isfinite().all():
            raise ArgumentError(f"{name} must hold finite values, got {tensor.abs().max().data}")


def _replace_group(
    group: Sequence[Replacement],
    device: torch.device | str | None,
    quantize_options: dict[str, Any],
) -> None:
    """Quantizes all modules of `group` before applying any, so that a failure cannot split it."""
    global_scale = None
    if len(group) > 1 and group[0].new.format == "nvfp4":
        weights = (
            replacement.get_float_tensors()[f"{replacement.prefix}weight"] for replacement in group
        )
        global_scale = _shared_scales.compute_global_scale(weights)
    for replacement in group:
        replacement.new.to(device).quantize(
            replacement.get_float_tensors(),
            prefix=replacement.prefix,
            global_scale=global_scale,
            **quantize_options,
        )
    for replacement in group:
        replacement.apply()


def _disable_unknown_save_methods(model: nn.Module) -> None:
    """Makes every unknown `save_pretrained` raise.

    It would write codes without a quantization config, and they would load as values. transformers'
    method is wrapped, and PEFT's saves only the adapters.
    """
    for module in model.modules():
        owners = [base for base in type(module).__mro__ if "save_pretrained" in vars(base)]
        is_known = any(base.__module__.startswith(("transformers.", "peft.")) for base in owners)
        if owners and not is_known and find_quantized_layers(module):
            module.save_pretrained = _library_patches.reject_save  # type: ignore[assignment]


def _disable_encoder_fast_path(model: nn.Module) -> None:
    """Disables the fast path of PyTorch's encoder, which passes weights to a fused kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
