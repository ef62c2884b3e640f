"""The layers that inference engines fuse into one GEMM.

vLLM, SGLang and TensorRT-LLM use the maximum of these layers' global scales without rescaling the
weights, so the layers must be saved with the same global scale.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..ops.producers import quantize
from ._adapters import BASE_LAYER_NAME

_FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_SIBLINGS = {name: names[0] for names in _FUSED_SIBLINGS for name in names}


def get_group_name(prefix: str) -> str:
    """Returns a name that the layer at `prefix` shares with the layers that it is fused with."""
    parent, _, name = prefix[:-1].removesuffix(f".{BASE_LAYER_NAME}").rpartition(".")
    return f"{parent}.{_FIRST_SIBLINGS.get(name, name)}"


def compute_global_scale(weights: Iterable[Tensor]) -> Tensor | None:
    """Returns the NVFP4 global scale for the amax over all `weights`."""
    amax = max(float(weight.detach().abs().max()) for weight in weights)
    return quantize(
        torch.full((16,), amax, dtype=torch.float32, device="cpu"), "nvfp4"
    ).global_scale
