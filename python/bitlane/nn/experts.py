"""The experts of a mixture-of-experts (MoE) layer."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..ops.moe import ACTIVATIONS, moe
from ..quantization._checkpoint_layouts import CheckpointLayout
from ..quantized_tensor import QuantizedTensor
from . import _stored_layer
from ._forward import cast_input, get_bias
from ._fused_weight import FusedWeight
from ._stored_layer import LinearSpec
from .feed_forward import NAMES
from .packed_module import PackedModule, require_sizes

Module = TypeVar("Module", bound="Experts")


class Experts(PackedModule):
    """`bitlane.moe` with its weights. Expert `e` is stored as `e.gate_proj`, and so on.

    Args:
        activation: the activation function, which with `limit` is as in `moe`. It must be
            `"relu2"` if `gated` is False.
        names: the names of the gate, up and down layers.
        share: the local experts, a contiguous range. Other experts contribute nothing to the
            output, and their tensors in a `state_dict` are skipped.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        format: str,
        activation: str = "silu",
        limit: float | None = None,
        gated: bool = True,
        bias: bool = False,
        names: Sequence[str] = NAMES,
        share: range | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        _ops.get_option("activation", activation, ACTIVATIONS)
        if not gated and activation != "relu2":
            raise ArgumentError(f"activation must be 'relu2' without a gate, got {activation!r}")
        share = range(num_experts) if share is None else share
        if share.step != 1 or not 0 <= share.start < share.stop <= num_experts:
            raise ArgumentError(
                f"share must be one or more consecutive experts of {num_experts}, got {share}"
            )
        self.num_experts, self.share, self.first_expert = num_experts, share, share.start
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.limit = activation, limit
        self.names = tuple(names[-3 if gated else -2 :])

        def make_stacked_weight(
            name: str, layer_names: Sequence[str], n: int, k: int
        ) -> FusedWeight:
            groups = [
                [LinearSpec(f"{e}.{layer}.", n, k, bias) for layer in layer_names] for e in share
            ]
            return FusedWeight(name, groups, format, gated=len(layer_names) == 2, stacked=True)

        gate_up = make_stacked_weight("gate_up", self.names[:-1], intermediate_size, hidden_size)
        down = make_stacked_weight("down", self.names[-1:], hidden_size, intermediate_size)
        super().__init__([gate_up, down], device, dtype)

    def extra_repr(self) -> str:
        return f"{self.activation}, {self.share} of {self.num_experts}; {super().extra_repr()}"

    def get_claimed_keys(self, prefix: str, layout: CheckpointLayout) -> list[str]:
        tensor_names = _stored_layer.get_possible_names(layout)
        experts = range(self.num_experts)
        return [
            f"{prefix}{e}.{name}.{tensor_name}"
            for e in experts
            for name in self.names
            for tensor_name in tensor_names
        ]

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        for key in list(state):
            expert = key.removeprefix(prefix).partition(".")[0]
            is_expert = key.startswith(prefix) and expert.isdecimal()
            if is_expert and int(expert) < self.num_experts and int(expert) not in self.share:
                del state[key]
        super()._load_from_state_dict(state, prefix, *arguments)

    def quantize(
        self: Module, tensors: Mapping[str, Tensor], *, prefix: str = "", **options: Any
    ) -> Module:
        """Quantizes `tensors`, which may also contain the weights of all experts stacked.

        The stacked tensors are `gate_up_proj` `(E, 2 I, H)` or `up_proj` `(E, I, H)`, and
        `down_proj` `(E, H, I)`. The names of their biases have the suffix `_bias`.
        """
        layers = dict(tensors)
        up_name = "gate_up_proj" if len(self.names) == 3 else "up_proj"
        for stacked_name, names in ((up_name, self.names[:-1]), ("down_proj", self.names[-1:])):
            for suffix, tensor_name in (("", "weight"), ("_bias", "bias")):
                for expert, tensor in enumerate(tensors.get(prefix + stacked_name + suffix, ())):
                    for name, part in zip(names, tensor.chunk(len(names)), strict=True):
                        layers[f"{prefix}{expert}.{name}.{tensor_name}"] = part
        return super().quantize(layers, prefix=prefix, **options)

    def forward(
        self, x: Tensor | QuantizedTensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        gate_up, down = self.fused_weights
        x, dtype, result_dtype = cast_input(self, x)
        buffers = self.get_buffers(x)
        out = x.codes.new_empty(x.shape, dtype=dtype) if isinstance(x, QuantizedTensor) else None
        return moe(
            x,
            gate_up.get_view(buffers),
            down.get_view(buffers),
            topk_ids.contiguous(),
            topk_weights.contiguous(),
            activation=self.activation,
            limit=self.limit,
            gate_up_bias=get_bias(gate_up, buffers, dtype),
            down_bias=get_bias(down, buffers, dtype),
            first_expert=self.first_expert,
            total_experts=self.num_experts,
            out=out,
        ).to(result_dtype)
