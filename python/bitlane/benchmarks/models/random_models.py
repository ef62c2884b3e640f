"""Full-size models with random weights. Every layer starts as an alias of the first."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from ...nn import Experts
from ...nn._fused_linear import find_quantized_layers
from ...quantization.quantize_model import quantize_model
from ...quantized_weight import QuantizedWeight
from ...testing.reference import BLOCK

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
SIZES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
    },
}
SMALL_SIZES: dict[str, dict[str, Any]] = {
    "Small": SIZES["Qwen3-30B-A3B"]
    | {"vocab_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 64}
    | {"hidden_size": 128, "moe_intermediate_size": 128, "num_key_value_heads": 1}
    | {"num_experts": 4, "num_experts_per_tok": 2}
}


def _vary_block_magnitudes(weight: torch.Tensor) -> None:
    """Scales each 128x128 block by a random gain, so that a scale indexing error is detected."""
    for rows in weight.split(BLOCK, -2):
        blocks = rows.unflatten(-1, (-1, BLOCK))
        blocks *= torch.rand_like(blocks[..., :1, :, :1]) + 0.5


def make_single_layer_model(sizes: dict[str, Any], device: torch.device) -> Any:
    config = AutoConfig.for_model(**sizes | {"num_hidden_layers": 1})
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Small embeddings would let attention make all tokens similar and route them to few experts.
    model.get_input_embeddings().weight.data.normal_()
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name:
            _vary_block_magnitudes(weight.data)
    return model.eval().requires_grad_(False)


def copy_layers(model: Any) -> Any:
    """Returns a copy that shares the embeddings and the output layer."""
    shared = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def make_quantized_copy(model: Any, format: str) -> Any:
    """Returns a quantized copy of `model`, and writes the dequantized weights back to `model`, so
    that it can serve as the reference."""
    quantized_model = quantize_model(copy_layers(model), format)
    for path, module in quantized_model.named_modules():
        if isinstance(module, Experts):
            for name, weight in zip(
                ("gate_up_proj", "down_proj"), module.fused_weights, strict=True
            ):
                out = model.get_parameter(f"{path}.{name}").data
                weight.get_view(module._buffers).dequantize(out=out)
    for prefix, (module, spec) in find_quantized_layers(quantized_model).items():
        if not isinstance(module, Experts):
            layer = QuantizedWeight.from_state_dict(module.export_layers([spec])[0], format)
            out = model.get_parameter(f"{prefix}weight").data
            layer.to(out.device).dequantize(out=out)
    return quantized_model


def _get_tensors(layer: nn.Module) -> list[torch.Tensor]:
    return list(chain(layer.parameters(), layer.buffers()))


def get_layer_bytes(model: Any) -> int:
    """Returns the size in bytes of the first layer's matrices, including the router's."""
    return sum(tensor.nbytes for tensor in _get_tensors(model.model.layers[0]) if tensor.dim() > 1)


def replicate_layers(model: Any, layer_count: int) -> None:
    """Extends `model` to `layer_count` layers, which share the memory of the first."""
    config, layers = model.config, model.model.layers
    for index in range(1, layer_count):
        layer = copy.deepcopy(layers[0], {id(config): config})
        for tensor, first in zip(_get_tensors(layer), _get_tensors(layers[0]), strict=True):
            tensor.data = first.data
        layer.self_attn.layer_idx = index
        layers.append(layer)
    config.num_hidden_layers = layer_count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types * layer_count


@contextmanager
def keep_only_last_layer(model: Any) -> Iterator[None]:
    """Zeroes the norms of the other layers, which then add nothing to the residual stream. Their
    tensors stay the same objects, so the code that is compiled here is the code that is timed."""
    layers = model.model.layers[:-1]
    weights = [weight for name, weight in layers.named_parameters() if "layernorm" in name]
    originals = [weight.data for weight in weights]
    for weight in weights:
        weight.data = torch.zeros_like(weight)
    yield
    for weight, original in zip(weights, originals, strict=True):
        weight.data = original


def move_model(model: Any, device: torch.device) -> None:
    """Moves `model` to `device`. The layers share their memory on the host, and each gets a copy on
    a GPU. The tensors stay the same objects, so compiled code stays valid."""
    moved: dict[int, torch.Tensor] = {}
    for tensor, old in [(tensor, tensor.data) for tensor in _get_tensors(model)]:
        if old.data_ptr() not in moved:
            tensor.data = moved[old.data_ptr()] = old.to(device)
        else:
            first = moved[old.data_ptr()]
            tensor.data = first.clone() if first.is_cuda else first
