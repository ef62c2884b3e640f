"""Cases for the convolutions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.conv import conv2d, conv3d
from ...ops.producers import activation, quantize
from ...ops.quantize_weight import quantize_weight
from .. import producer_reference, reference
from ..case import Baseline, Case, Inputs


class ConvCase(Case):
    """An fp16 convolution with kernel size 3 and padding 1. The inputs are `x` and the weight."""

    def __init__(self, batch: int, sizes: Sequence[int], channels: int, filters: int) -> None:
        self.shape = (batch, *sizes, channels)
        self.filter_shape = (filters, *[3] * len(sizes), channels)
        self.convolve: Callable[..., Tensor] = conv2d if len(sizes) == 2 else conv3d
        self.name = f"{batch} x {'x'.join(map(str, sizes))}, C {channels}, K {filters}"
        positions = batch * math.prod(sizes)
        self.flop_count = 2 * positions * math.prod(self.filter_shape)
        self.bytes_read = 2 * (math.prod(self.shape) + math.prod(self.filter_shape))
        self.bytes_written = 2 * positions * filters

    def make_inputs(self, device: torch.device) -> Inputs:
        x, weight = (torch.randn(shape, device=device) for shape in (self.shape, self.filter_shape))
        return x.half(), weight.div_(weight[0].numel() ** 0.5).half()

    def run(self, inputs: Inputs, out: Any = None) -> Tensor:
        return self.convolve(*inputs, padding=1, out=out)

    def compute_expected(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        x, weight = (operand.double() for operand in inputs[:2])
        unit_parameters = [[1] * (x.dim() - 2)] * 3
        return reference.convolve(x, weight, *unit_parameters), reference.convolve(
            x.abs(), weight.abs(), *unit_parameters
        )

    def check(self, result: Tensor, expected: tuple[Tensor, Tensor]) -> None:
        reference.check_gemm(result, *expected, reference.FP16_ACCUMULATION_ERROR)

    def compute_error(self, result: Tensor, expected: tuple[Tensor, Tensor]) -> float:
        return reference.compute_relative_error(result, expected[0])

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def bind(inputs: Inputs) -> Callable[[], Tensor]:
            x, weight = (operand.movedim(-1, 1) for operand in inputs)
            function = F.conv2d if x.dim() == 4 else F.conv3d
            return lambda: function(x, weight, padding=1).movedim(1, -1)

        return {"cuDNN" if device.type == "cuda" else "PyTorch": bind}


class FusedCase(ConvCase):
    """A convolution with a fused bias, residual and SiLU."""

    def __init__(self, *size: Any) -> None:
        super().__init__(*size)
        self.name += ", bias, residual, SiLU"
        self.bytes_read += self.bytes_written

    def make_inputs(self, device: torch.device) -> Inputs:
        residual = torch.randn(*self.shape[:-1], self.filter_shape[0], device=device).half()
        return (
            *super().make_inputs(device),
            torch.randn(self.filter_shape[0], device=device).half(),
            residual,
        )

    def run(self, inputs: Inputs, out: Any = None) -> Tensor:
        return self.convolve(*inputs[:3], padding=1, residual=inputs[3], activation="silu", out=out)

    def compute_expected(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        output, magnitude = super().compute_expected(inputs)
        return F.silu(output + inputs[2] + inputs[3]), magnitude

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def bind_unfused(inputs: Inputs) -> Callable[[], Tensor]:
            """Runs SiLU in a separate launch. The bias and the residual remain fused."""
            return lambda: activation(
                self.convolve(*inputs[:3], padding=1, residual=inputs[3]), "silu"
            )

        return {"Two launches": bind_unfused}


class Nvfp4Case(ConvCase):
    """Both operands are NVFP4."""

    def __init__(self, *size: Any) -> None:
        super().__init__(*size)
        self.name += ", NVFP4"
        self.bytes_read = self.bytes_read * 9 // 32

    def make_inputs(self, device: torch.device) -> Inputs:
        x, weight = super().make_inputs(device)
        return quantize(x, "nvfp4"), quantize_weight(weight.flatten(1), "nvfp4")

    def run(self, inputs: Inputs, out: Any = None) -> Tensor:
        return self.convolve(*inputs, padding=1, kernel_size=3, out=out)

    def _dequantize_inputs(self, inputs: Inputs) -> Inputs:
        weight = producer_reference.make_weight_decoder(inputs[1])(0).view(self.filter_shape)
        return tuple(t.float().bfloat16() for t in (producer_reference.decode(inputs[0]), weight))

    def compute_expected(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return super().compute_expected(self._dequantize_inputs(inputs))

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        def bind_16_bit(inputs: Inputs) -> Callable[[], Tensor]:
            operands = self._dequantize_inputs(inputs)
            return lambda: self.convolve(*operands, padding=1)

        return {"16-bit operands": bind_16_bit}


def cases(suite: str, device: torch.device) -> list[Case]:
    small_cases: list[Case] = [
        ConvCase(2, (13, 11), 72, 40),
        FusedCase(1, (3, 9, 7), 24, 48),
        Nvfp4Case(2, (3, 6, 5), 32, 24),
    ]
    if device.type == "cpu":
        return small_cases
    if suite == "verify":
        return [*small_cases, ConvCase(3, (70, 67), 136, 328), ConvCase(2, (5, 30, 41), 96, 264)]
    video = (1, (4, 120, 208), 384, 384)
    if suite == "main":
        return [
            ConvCase(32, (56, 56), 256, 256),
            ConvCase(1, (256, 256), 512, 512),
            ConvCase(1, (4, 60, 104), 512, 512),
            ConvCase(*video),
            ConvCase(1, (4, 240, 416), 96, 96),
            FusedCase(32, (56, 56), 64, 64),
            FusedCase(*video),
            Nvfp4Case(*video),
        ]
    return [
        ConvCase(1, (32, 32), 320, 320),
        ConvCase(8, (14, 14), 1024, 1024),
        ConvCase(1, (1024, 1024), 128, 8),
        ConvCase(1, (1, 60, 104), 384, 384),
        ConvCase(1, (4, 240, 416), 192, 192),
    ]
