"""The feed-forward block."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _ops
from ..ops import producers
from ..quantized_tensor import QuantizedTensor
from ._forward import (
    cast_input,
    get_input_scale,
    run_gemm,
    run_linear,
    runs_native_gemm,
    scale_input,
)
from ._fused_linear import FusedLinearOwner
from ._fused_weight import FusedWeight
from ._stored_layer import LinearSpec
from .packed_module import require_sizes

NAMES = ("gate_proj", "up_proj", "down_proj")
ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


class FeedForward(FusedLinearOwner):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))` in two GEMMs.

    If `gated` is False, it computes `down_proj(activation(up_proj(x)))`. With block FP8, the first
    GEMM writes the FP8 input of the second. The layers are child modules. If one has a hook or is
    replaced, the block calls them one by one, which is slower.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        format: str,
        activation: str = "silu",
        gated: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        _ops.get_option("activation", activation, _ops.ACTIVATIONS)
        *up_names, down_name = NAMES[not gated :]
        specs = [LinearSpec(f"{name}.", intermediate_size, hidden_size, bias) for name in up_names]
        gate_up = FusedWeight("gate_up", [specs], format, gated=gated)
        specs = [LinearSpec(f"{down_name}.", hidden_size, intermediate_size, bias)]
        super().__init__([gate_up, FusedWeight("down", [specs], format)], device, dtype)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.gated = activation, gated
        self.add_layers(self)

    def extra_repr(self) -> str:
        return f"{self.activation}; {super().extra_repr()}"

    def compute_layer(self, x: Tensor, index: int) -> Any:
        gate_up, down = self.fused_weights
        if index == len(gate_up.specs):
            return run_linear(self, down, x)
        return run_linear(self, gate_up, x).chunk(len(gate_up.specs), -1)[index].contiguous()

    def _call_layers(self, x: Tensor | QuantizedTensor) -> Any:
        activate = ACTIVATION_FUNCTIONS[self.activation]
        gate = activate(self.get_submodule("gate_proj")(x)) if self.gated else None
        up = self.get_submodule("up_proj")(x)
        return self.get_submodule("down_proj")(activate(up) if gate is None else gate * up)

    def forward(self, x: Tensor | QuantizedTensor) -> Any:
        if not self.has_original_layers(self):
            return self._call_layers(x)
        gate_up, down = self.fused_weights
        x, dtype, result_dtype = cast_input(self, x)
        buffers = self.get_buffers(x)
        x = scale_input(self, gate_up, buffers, x)
        epilogue_options: dict[str, Any] = {
            "activation": self.activation,
            "channel_scale": buffers[down.channel_scale_name],
        }
        if self.format == "fp8_block":
            epilogue_options["to"] = "fp8_block"
        elif (input_scale := get_input_scale(self, down, buffers, x)) is not None:
            epilogue_options |= {"to": "nvfp4", "global_scale": input_scale}
        is_quantized = self.format == "fp8_block" or isinstance(x, QuantizedTensor)
        # The native GEMM has no activation epilogue.
        if is_quantized and runs_native_gemm(self, gate_up, x):
            activate = producers.gated_activation if self.gated else producers.activation
            intermediate = activate(run_gemm(gate_up, buffers, x, dtype), **epilogue_options)
        else:
            intermediate = run_gemm(gate_up, buffers, x, dtype, **epilogue_options)
        result = run_gemm(down, buffers, intermediate, dtype)
        return result if dtype is result_dtype else result.to(result_dtype)
