"""The integration of bitlane into `save_pretrained`.

A checkpoint's quantization config is derived from the modules at each save. So it is correct
regardless of which submodule was quantized or is saved, and of where `quantize_model` stopped.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..distributed import ExpertParallel
from ..errors import ArgumentError
from ..nn import Experts, PackedModule, _stored_layer
from ..nn._fused_linear import find_quantized_layers
from ..nn._stored_layer import PRE_QUANT_SCALE, LinearSpec
from ..quantization import _shared_scales
from ..quantization._adapters import BASE_LAYER_NAME
from ..quantization._checkpoint_layouts import COMPRESSED_NVFP4, MODELOPT, CheckpointLayout
from ..quantization._module_matching import is_experts_module
from . import _names, _scheme, _stock_loaders
from ._scheme import Scheme

Layers = Mapping[str, tuple[PackedModule, LinearSpec]]
State = dict[str, Tensor]


def describe_model(model: Any, layout: Any, has_awq_scales: bool = False) -> Scheme:
    """Returns the scheme of a model whose quantized layers have `layout`."""
    unquantized = []
    for name, module in model.named_modules():
        if is_experts_module(module):
            experts, layers = range(len(module.down_proj)), _names.get_expert_names(model)
            unquantized += [name, *(f"{name}.{e}.{layer}" for e in experts for layer in layers)]
        elif any(parameter.dim() == 2 for parameter in module.parameters(recurse=False)):
            unquantized.append(name)
    return _scheme.make_scheme(
        layout, _names.get_checkpoint_module_names(model, unquantized), has_awq_scales
    )


def _check_loadable(model: Any, layers: Layers, state: State) -> CheckpointLayout:
    """Returns the common layout of `layers`. Raises if bitlane could not reload `state`."""
    first_prefix, (first_module, _) = next(iter(layers.items()))
    expert_names, tied_weights = (
        _names.get_expert_names(model),
        getattr(model, "all_tied_weights_keys", {}),
    )
    tied_keys = {*tied_weights.keys(), *tied_weights.values()}
    for prefix, (module, spec) in layers.items():
        name, layout = prefix[:-1], module.layout
        if layout is None:
            raise ArgumentError(f"{name} must have weights to be saved. Call its quantize")
        if layout != first_module.layout:
            raise ArgumentError(
                f"all quantized layers must have one format and layout to be saved, got "
                f"{first_module.layout} in {first_prefix[:-1]} and {layout} in {name}"
            )
        if name.endswith(f".{BASE_LAYER_NAME}"):
            raise ArgumentError(
                f"a model must have no adapters to be saved whole, got one around {name}. "
                "Save the PEFT model, which writes the adapters, or call its unload first"
            )
        if f"{prefix}weight" in tied_keys:
            raise ArgumentError(f"{name} must be unquantized to be saved, as its weight is tied")
        if isinstance(module, ExpertParallel) and module.ranks > 1:
            experts = prefix.removesuffix(f".{spec.prefix}")
            raise ArgumentError(f"{experts} must hold all experts to be saved, got {module.share}")
        if isinstance(module, Experts) and module.names != expert_names[-len(module.names) :]:
            raise ArgumentError(
                f"experts must have the layers {expert_names} to be saved, got {name}. Give the "
                "whole model to quantize_model, and leave parts of it with skip"
            )
        _stored_layer.read_layer(state, prefix, replace(spec, prefix=""), layout)
    assert first_module.layout is not None
    return first_module.layout


def _check_other_readers(layers: Layers, state: State, layout: CheckpointLayout) -> None:
    """Raises if transformers or an inference engine is known to misread the checkpoint."""
    experts = (prefix for prefix, (module, _) in layers.items() if isinstance(module, Experts))
    if layout == COMPRESSED_NVFP4 and (prefix := next(experts, None)):
        raise ArgumentError(
            f"NVFP4 experts such as {prefix[:-1]} must not be saved in compressed-tensors' layout, "
            "where transformers' own loader ignores their global scales. Quantize with "
            "compressed_tensors=False, for ModelOpt's layout"
        )
    if key := _stock_loaders.find_misread_fp8_scales(state, is_dequantized=True, is_stacked=True):
        raise ArgumentError(
            f"{key} must be equal for the partial FP8 blocks that transformers' own loader "
            "confuses. Give the whole model to quantize_model, and leave parts of it with skip"
        )
    if layout.global_scale is None:
        return
    first_keys: dict[str, str] = {}
    for prefix in layers:
        key = prefix + layout.global_scale
        first_key = first_keys.setdefault(_shared_scales.get_group_name(prefix), key)
        if float(state[key]) != float(state[first_key]):
            raise ArgumentError(
                f"{first_key} and {key} must be equal, because engines fuse these layers under one "
                f"global scale, got {float(state[first_key]):g} and {float(state[key]):g}. "
                "Quantize them in one call"
            )


@contextmanager
def _set_temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute `name` of `owner` within the context. A `value` of None removes it."""
    attributes = vars(owner)
    previous = {name: attributes.pop(name)} if name in attributes else {}
    if value is not None:
        attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)


def _get_scheme(model: Any, layers: Layers, state: State) -> Scheme:
    layout = _check_loadable(model, layers, state)
    scheme = getattr(model.config, "quantization_config", None)
    if isinstance(scheme, Scheme) and (scheme.layout, scheme.loaded_layers) == (layout, {*layers}):
        return scheme  # A loaded checkpoint is saved with its original scheme.
    if (
        scheme is not None
        and getattr(model, "hf_quantizer", None)
        and not isinstance(scheme, Scheme)
    ):
        raise ArgumentError(
            "a model with bitlane's layers must have no other quantization_config to be saved, "
            f"got a {type(scheme).__name__}"
        )
    _check_other_readers(layers, state, layout)
    has_awq_scales = any(prefix + PRE_QUANT_SCALE in state for prefix in layers)
    return describe_model(model, layout, has_awq_scales and layout == MODELOPT)


@contextmanager
def describe_checkpoint(model: Any, state: State | None) -> Iterator[State | None]:
    """Temporarily sets the config of `model` to describe `state`, and yields `state`.

    `state` defaults to `model.state_dict()`. Raises before anything is written if the checkpoint
    would not reload correctly.
    """
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
        yield state
        return
    layers = find_quantized_layers(model)
    state = model.state_dict() if state is None else state
    scheme = _get_scheme(model, layers, state) if layers else None
    with ExitStack() as stack:
        # A submodule that was quantized separately has a scheme in its own config.
        for submodule in model.modules():
            is_model = isinstance(submodule, PreTrainedModel)
            if is_model and isinstance(
                getattr(submodule.config, "quantization_config", None), Scheme
            ):
                stack.enter_context(_set_temporarily(submodule.config, "quantization_config", None))
        conversions = _names.get_safe_conversions(model, list(layers))
        stack.enter_context(_set_temporarily(model.config, "quantization_config", scheme))
        stack.enter_context(_set_temporarily(model, "_weight_conversions", conversions))
        # With a quantizer, `save_pretrained` would ignore its `state_dict` argument.
        stack.enter_context(_set_temporarily(model, "hf_quantizer", None))
        yield state
