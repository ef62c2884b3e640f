"""Wraps the methods of other libraries that would mishandle a quantized module.

A module cannot see the model that holds it, so the wrappers are on those libraries' base classes.
For a model without quantized modules, each calls the original and changes nothing.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError


def _find_quantized_layers(model: nn.Module) -> Any:
    return import_module("._fused_linear", __package__).find_quantized_layers(model)


def _count_parameters(
    original: Callable[..., int],
    model: Any,
    only_trainable: bool = False,
    *others: Any,
    **options: Any,
) -> int:
    specs = [] if only_trainable else [spec for _, spec in _find_quantized_layers(model).values()]
    count = sum(spec.out_features * (spec.in_features + spec.has_bias) for spec in specs)
    return count + original(model, only_trainable, *others, **options)


def _save_transformers_model(
    original: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    has_scheme = hasattr(getattr(model.config, "quantization_config", None), "loaded_layers")
    state = arguments[2] if len(arguments) > 2 else options.get("state_dict")
    if not has_scheme and not _find_quantized_layers(model):
        _reject_foreign_codes(model, state or {})
        return original(model, *arguments, **options)
    saving = import_module("..transformers._saving", __package__)
    with saving.describe_checkpoint(model, state) as state:
        if len(arguments) > 2:
            return original(model, *arguments[:2], state, *arguments[3:], **options)
        return original(model, *arguments, **options | {"state_dict": state})


def _reject_foreign_codes(model: Any, state: dict[str, Any]) -> None:
    """FP8 codes have the shape of the weight that they replace, so they would load as values."""
    if not state or getattr(model.config, "quantization_config", None):
        return
    for name, parameter in model.named_parameters():
        has_scales = f"{name}_scale_inv" in state or f"{name}_scale" in state
        dtype = getattr(state.get(name), "dtype", None)
        if has_scales and dtype is torch.float8_e4m3fn and parameter.element_size() > 1:
            raise ArgumentError(
                f"state_dict must not hold FP8 codes for an unquantized model, got them in {name}. "
                "Call save_pretrained on the model that they came from"
            )


def reject_save(*_: Any, **__: Any) -> None:
    raise ArgumentError(
        "save_pretrained can describe quantized weights only for a model of transformers. "
        "Save this one's state_dict, and load that into a model which was quantized alike"
    )


def _save_other_model(
    original: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    if isinstance(model, nn.Module) and _find_quantized_layers(model):
        reject_save()
    return original(model, *arguments, **options)


def _inject_adapter(
    original: Callable[..., Any],
    tuner: Any,
    model: Any,
    adapter_name: str,
    *others: Any,
    **options: Any,
) -> Any:
    """PEFT skips a target that it does not find, and only finds unquantized ones."""
    if layers := _find_quantized_layers(model):
        import_module("..quantization._adapters", __package__).check_targets(
            tuner.peft_config[adapter_name], layers
        )
    return original(tuner, model, adapter_name, *others, **options)


def _offload_group(original: Callable[..., None], group: Any) -> None:
    """A group that keeps copies on the CPU offloads its modules' parameters, but not buffers."""
    original(group)
    owner_class = import_module(".packed_module", __package__).PackedModule
    modules = (module for root in group.modules for module in root.modules())
    owners = (module for module in modules if isinstance(module, owner_class))
    for buffer in (buffer for owner in owners for buffer in owner.buffers(recurse=False)):
        buffer.data = group.cpu_param_dict.get(buffer, buffer.data)


# Module, class, method, and the wrapper, which gets the original method as its first argument.
_pending_patches: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _save_transformers_model),
    ("transformers.modeling_utils", "PreTrainedModel", "num_parameters", _count_parameters),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _save_other_model),
    ("diffusers.models.modeling_utils", "ModelMixin", "num_parameters", _count_parameters),
    ("diffusers.hooks.group_offloading", "ModuleGroup", "_offload_to_memory", _offload_group),
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained", _save_other_model),
    ("peft.tuners.tuners_utils", "BaseTuner", "inject_adapter", _inject_adapter),
]


def _wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, method)


def _patch_imported_libraries(*_: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return  # Slicing a ModuleList runs this hook, and a trace would guard on sys.modules.
    for patch in list(_pending_patches):
        module_name, class_name, name, wrapper = patch
        if hasattr(owner := getattr(sys.modules.get(module_name), class_name, None), name):
            _pending_patches.remove(patch)
            _wrap_method(owner, name, wrapper)


@cache
def _watch_new_modules() -> None:
    """A library that is imported later has to register a child module to hold one of ours."""
    nn.modules.module.register_module_module_registration_hook(_patch_imported_libraries)


def install_patches() -> None:
    _watch_new_modules()
    _patch_imported_libraries()
