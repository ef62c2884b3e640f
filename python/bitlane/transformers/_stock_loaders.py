"""Rejects the checkpoints that transformers' built-in quantizers silently misread.

After `install_patches`, those quantizers raise an error that names the correct loader.
"""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from .._weight_storage import BLOCK
from ..errors import ArgumentError
from ..nn import _partial_blocks
from ..quantization import _shared_scales
from ..quantization._checkpoint_layouts import BLOCK_FP8, COMPRESSED_NVFP4
from ..quantization._module_matching import is_experts_module
from . import _names
from ._checkpoint import Checkpoint

_EXPERT_KEY = re.compile(r"experts\.\d+\.")


def find_misread_fp8_scales(
    tensors: Mapping[str, Tensor], *, is_dequantized: bool, is_stacked: bool
) -> str | None:
    """Returns the key of block scales that transformers would apply to the wrong values, or None.

    `is_dequantized` means that it dequantizes the weights, and `is_stacked` that it keeps them in
    FP8 and stacks the experts.
    """
    first_siblings: dict[str, Tensor] = {}
    for key in tensors:
        prefix = key.removesuffix(BLOCK_FP8.scales)
        if prefix == key or prefix + BLOCK_FP8.codes not in tensors:
            continue
        codes, group = tensors[prefix + BLOCK_FP8.codes], _shared_scales.get_group_name(prefix)
        if codes.dtype is not torch.float8_e4m3fn or codes.dim() != 2:
            continue
        axes = _partial_blocks.find_misread_axes(codes.shape) if is_dequantized else []
        is_pair = is_stacked and _EXPERT_KEY.search(key) and group.endswith(("gate_proj", "w1"))
        is_pair = bool(is_pair) and _partial_blocks.is_misread_when_stacked(codes.shape)
        if axes or is_pair:
            scales = [tensors[key].float()]
            scales += [first_siblings.setdefault(group, scales[0])] * is_pair
            if not all(
                map(torch.equal, scales, _partial_blocks.unify_scales(scales, axes, is_pair))
            ):
                return key
    return None


def _find_misread_fp8(config: Any, tensors: Checkpoint, stacks_experts: bool) -> str | None:
    if tuple(config.weight_block_size or ()) != (BLOCK, BLOCK):
        return None
    is_stacked = stacks_experts and not config.dequantize
    return find_misread_fp8_scales(tensors, is_dequantized=config.dequantize, is_stacked=is_stacked)


def _find_misread_nvfp4(_: Any, tensors: Checkpoint, stacks_experts: bool) -> str | None:
    """Returns the key of an expert's global scale, which transformers ignores, or None."""
    keys = (key for key in tensors if key.endswith(f".{COMPRESSED_NVFP4.global_scale}"))
    return next(filter(_EXPERT_KEY.search, keys), None) if stacks_experts else None


def _patch_quantizer(
    quantizer_class: Any, find_misread: Callable[[Any, Checkpoint, bool], str | None]
) -> None:
    original = quantizer_class._process_model_before_weight_loading

    @wraps(original)
    def process_model(quantizer: Any, model: Any, **options: Any) -> Any:
        files = [
            f for f in options.get("checkpoint_files") or () if str(f).endswith(".safetensors")
        ]
        tensors, stacks_experts = (
            Checkpoint(files, str),
            any(map(is_experts_module, model.modules())),
        )
        key = find_misread(quantizer.quantization_config, tensors, stacks_experts)
        if stacks_experts and not _names.find_stacked_layer_names(model):
            # For a model such as gpt-oss, transformers drops separately stored experts.
            key = key or next(filter(_EXPERT_KEY.search, tensors), None)
        if key:
            raise ArgumentError(
                f"transformers' own loader would misread {key}. Load this checkpoint with "
                "bitlane.transformers.from_pretrained"
            )
        return original(quantizer, model, **options)

    quantizer_class._process_model_before_weight_loading = process_model


def install_patches() -> None:
    _patch_quantizer(FineGrainedFP8HfQuantizer, _find_misread_fp8)
    _patch_quantizer(CompressedTensorsHfQuantizer, _find_misread_nvfp4)
