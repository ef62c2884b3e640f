"""Normalization layers that can write their output in the input format of the next GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _ops
from .._weight_storage import copy_if_misaligned, require_storage
from ..errors import ArgumentError
from ..ops import norms
from ..ops._output_spec import GlobalScale
from .packed_module import require_sizes

_READ_ONLY_OPERANDS = ("residual_gate", "scale", "shift", "gate", "channel_scale")


class _Norm(nn.Module):
    _function: Callable[..., Any]

    def __init__(
        self,
        size: int,
        eps: float,
        parameters: dict[str, Tensor | None],
        to: str | None,
        global_scale: GlobalScale,
    ) -> None:
        super().__init__()
        require_sizes(size=size)
        if eps is None:
            raise ArgumentError("eps must be a number, got None")
        if to is not None:
            _ops.get_option("to", to, _ops.FORMATS)
        self.size, self.eps, self.format = size, eps, to
        self.global_scale = global_scale
        if global_scale is None and to not in (None, "fp8_block"):
            self.global_scale = "dynamic"
        for name, value in parameters.items():
            self.register_parameter(name, None if value is None else nn.Parameter(value, False))

    def extra_repr(self) -> str:
        return f"{self.size}, eps={self.eps}, to={self.format}"

    def forward(self, x: Tensor, **terms: Any) -> Any:
        """Normalizes the 16-bit tensor `x`.

        `terms` are keyword arguments of the norm function, such as `residual`, `scale` and `shift`.
        """
        if x.shape[-1:] != (self.size,):
            raise ArgumentError(
                f"x must have a last dimension of {self.size}, got the shape {tuple(x.shape)}"
            )
        inputs = {"weight": self._parameters["weight"], "bias": self._parameters["bias"], "x": x}
        for name, tensor in inputs.items():
            if tensor is not None:
                if tensor.dtype is not x.dtype or not tensor.is_contiguous():
                    require_storage(name, tensor)
                    tensor = tensor.to(x.dtype).contiguous()
                inputs[name] = copy_if_misaligned(name, tensor)
        for name, operand in terms.items():
            if name in _READ_ONLY_OPERANDS and operand is not None:
                terms[name] = copy_if_misaligned(name, operand)
        return self._function(
            **inputs, eps=self.eps, to=self.format, global_scale=self.global_scale, **terms
        )

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Loads the parameters, and copies those that are misaligned.

        With `assign=True`, a parameter can be a view of a memory-mapped file, and compiled code
        cannot check its alignment.
        """
        super()._load_from_state_dict(*arguments)
        for name, parameter in self.named_parameters():
            parameter.data = copy_if_misaligned(name, parameter.data)


class RMSNorm(_Norm):
    """`torch.nn.RMSNorm` over the last axis, implemented with `bitlane.rms_norm`.

    `eps` defaults to 1e-6, as in Llama and Qwen. PyTorch's default, None, means the machine
    epsilon, so pass the value that the model was trained with.

    With `to`, the output is a `QuantizedTensor`. `global_scale` is then a number, or by default
    dynamic.
    """

    _function = staticmethod(norms.rms_norm)

    def __init__(
        self,
        size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        *,
        to: str | None = None,
        global_scale: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        weight = torch.ones(size, device=device, dtype=dtype) if elementwise_affine else None
        super().__init__(size, eps, {"weight": weight, "bias": None}, to, global_scale)


class LayerNorm(_Norm):
    """`torch.nn.LayerNorm` over the last axis, implemented with `bitlane.layer_norm`.

    `eps` defaults to 1e-5, as in PyTorch. For `to` and `global_scale`, see `RMSNorm`.
    """

    _function = staticmethod(norms.layer_norm)

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        to: str | None = None,
        global_scale: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        weight = torch.ones(size, device=device, dtype=dtype) if elementwise_affine else None
        zeros = torch.zeros_like(weight) if weight is not None and bias else None
        super().__init__(size, eps, {"weight": weight, "bias": zeros}, to, global_scale)
