"""The linear layer."""

from typing import Any

import torch
from torch import Tensor

from ..quantized_tensor import QuantizedTensor
from ..quantized_weight import QuantizedWeight
from ._forward import run_linear
from ._fused_weight import FusedWeight
from ._stored_layer import LinearSpec
from .packed_module import PackedModule, require_sizes


class Linear(PackedModule):
    """`torch.nn.Linear` with a weight in `"nvfp4"` or `"fp8_block"`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_sizes(in_features=in_features, out_features=out_features)
        spec = LinearSpec("", out_features, in_features, bias)
        super().__init__([FusedWeight("weight", [[spec]], format)], device, dtype)
        self.in_features, self.out_features = in_features, out_features

    @property
    def weight(self) -> QuantizedWeight | None:
        return self.get_weight(self.fused_weights[0])

    @property
    def bias(self) -> Tensor | None:
        return self._buffers[self.fused_weights[0].bias_name]

    def forward(self, x: Tensor | QuantizedTensor) -> Any:
        return run_linear(self, self.fused_weights[0], x)
