"""Loads quantized checkpoints in transformers, without dequantizing their weights.

After this import, every `from_pretrained` loads ModelOpt's NVFP4 checkpoints. transformers has its
own loaders for block FP8 and compressed-tensors, so those formats require this module's
`from_pretrained`.
"""

import os
from functools import partial
from typing import Any

import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.quantizers import auto

from ..distributed import get_experts_factory
from ..errors import ArgumentError
from . import _hub_kernels, _modelopt_config, _stock_loaders
from ._quantizer import Quantizer
from ._scheme import Scheme

__all__ = ["from_pretrained"]

# `register_quantizer` is not used, because it rejects a name that another package has registered.
auto.AUTO_QUANTIZATION_CONFIG_MAPPING["modelopt"] = Scheme
auto.AUTO_QUANTIZER_MAPPING["modelopt"] = Quantizer
_modelopt_config.install_patches()
_hub_kernels.install_patches()
_stock_loaders.install_patches()


def from_pretrained(
    pretrained_model_name_or_path: str | os.PathLike[str],
    *,
    model_class: Any = AutoModelForCausalLM,
    expert_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """Calls `model_class.from_pretrained` with `options`, for any checkpoint that bitlane supports.

    With `expert_group`, each of its ranks reads and stores only its shard of the experts.
    """
    config = options.get("config")
    if isinstance(config, PreTrainedConfig):
        settings = config.to_dict()
    else:
        settings, _ = PreTrainedConfig.get_config_dict(
            config or pretrained_model_name_or_path, **options
        )
    quantization_config = settings.get("quantization_config") or settings.get(
        "text_config", {}
    ).get("quantization_config")
    if not quantization_config:
        raise ArgumentError(
            f"{pretrained_model_name_or_path} must have a config.json with a quantization_config. "
            "For an unquantized model, see bitlane.quantize_model"
        )
    method = Scheme(**quantization_config).quant_method
    registries: tuple[Any, ...] = (
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING,
        auto.AUTO_QUANTIZER_MAPPING,
    )
    bitlane_entries = (Scheme, partial(Quantizer, make_experts=get_experts_factory(expert_group)))
    original_entries = [registry[method] for registry in registries]
    try:
        for registry, entry in zip(registries, bitlane_entries, strict=True):
            registry[method] = entry
        return model_class.from_pretrained(pretrained_model_name_or_path, **options)
    finally:
        for registry, entry in zip(registries, original_entries, strict=True):
            registry[method] = entry
