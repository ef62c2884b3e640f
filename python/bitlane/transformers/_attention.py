"""Grouped-query attention that reads a static KV cache once.

With a mask, transformers copies keys and values for each query head, because most of PyTorch's
kernels do not support grouped queries with a mask. cuDNN's does. The copy takes longer than a
quantized layer's GEMMs.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from transformers import AttentionInterface

# The replacement is registered under the same name, which transformers compares in many checks.
_original_sdpa = AttentionInterface()["sdpa"]
_EXTRA_OPTIONS = ("dropout", "position_bias", "softcap", "s_aux")


def enable_grouped_query_attention(model: nn.Module) -> None:
    """Enables grouped-query attention for `model` only, and not for others in the process."""
    for module in model.modules():
        if getattr(module, "num_key_value_groups", 1) > 1:
            module.uses_grouped_query_attention = True  # type: ignore[assignment]


@cache
def _selects_cudnn(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    query, cached = (
        torch.empty(1, *sizes, head_size, device=device, dtype=dtype) for sizes in ((2, 1), (1, 64))
    )
    mask = query.new_empty(1, 1, 1, 64, dtype=torch.bool)
    backend = torch._fused_sdp_choice(query, cached, cached, mask, enable_gqa=True)
    return bool(backend == SDPBackend.CUDNN_ATTENTION.value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _supports_masked_gqa(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and _selects_cudnn(device, dtype, head_size)


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Changes only compiled decoding: cuDNN would replan for each length of a growing cache."""
    if (
        torch.compiler.is_compiling()
        and getattr(module, "uses_grouped_query_attention", False)
        and attention_mask is not None
        and query.shape[2] == 1
        and key.shape == value.shape
        and not arguments
        and not any(_is_set(options.get(name)) for name in _EXTRA_OPTIONS)
        and _supports_masked_gqa(query.device, query.dtype, int(query.shape[-1]))
    ):
        result = F.scaled_dot_product_attention(
            query, key, value, attention_mask, scale=options.get("scaling"), enable_gqa=True
        )
        return result.transpose(1, 2).contiguous(), None
    return _original_sdpa(module, query, key, value, attention_mask, *arguments, **options)


AttentionInterface.register("sdpa", _compute_attention)
