"""Cases for the producers: the FlashRT functions, and the native operators at irregular widths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.norms import layer_norm, rms_norm
from ...ops.producers import gated_activation, quantize
from .. import producer_reference
from ..case import Case, Inputs
from . import _flashrt_cases
from ._producer_case import ProducerCase

BATCH_SIZE = 4
# The tensor arguments of each operation, other than `x`.
OPERATIONS = {
    "quantize": [],
    "gated_activation": [],
    "rms_norm": ["weight"],
    "residual rms_norm": ["weight", "residual"],
    "modulated layer_norm": ["scale", "shift"],
}


class NativeCase(ProducerCase):
    def __init__(self, operation: str, format: str | None, rows: int, width: int) -> None:
        self.operation = operation
        x = (BATCH_SIZE, rows // BATCH_SIZE, width * (2 if operation == "gated_activation" else 1))
        terms = {"weight": (width,), "residual": x}
        shapes = {name: terms.get(name, (BATCH_SIZE, 1, width)) for name in OPERATIONS[operation]}
        name = f"{operation} to {format or 'bf16'}, {rows} x {width}"
        super().__init__(name, {"x": x, **shapes}, torch.bfloat16, rows * width, format)

    def bind(self, inputs: Inputs, out: Any = None) -> Callable[[], Any]:
        functions: dict[str, Callable[..., Any]] = {
            "quantize": quantize,
            "gated_activation": gated_activation,
            "modulated layer_norm": layer_norm,
        }
        options = {
            "format" if self.operation == "quantize" else "to": self.format,
            "global_scale": None if self.format in (None, "fp8_block") else 2.0**-4,
        }
        return partial(
            functions.get(self.operation, rms_norm),
            **self.get_named_inputs(inputs),
            **options,
            out=out,
        )

    def run(self, inputs: Inputs, out: Any = None) -> Any:
        return self.bind(inputs, out)()

    def compute_expected(self, inputs: Inputs) -> Tensor:
        terms = self.get_named_inputs(inputs)
        x = terms.pop("x")
        if "norm" in self.operation:
            subtract_mean = "layer" in self.operation
            return producer_reference.compute_norm(
                x, subtract_mean, 1e-5 if subtract_mean else 1e-6, **terms
            )
        return (
            x.double()
            if self.operation == "quantize"
            else producer_reference.compute_gated_activation(x, "silu")
        )


def cases(suite: str, device: torch.device) -> list[Case]:
    if suite == "verify" or device.type == "cpu":
        native = [NativeCase(operation, "fp8_block", 36, 2880) for operation in OPERATIONS]
        return [*_flashrt_cases.make_small_cases(), *native]
    if suite == "main":
        return _flashrt_cases.make_benchmark_cases()
    sizes = [
        ("nvfp4", 768),
        ("nvfp4", 1152),
        ("nvfp4", 2880),
        ("nvfp4", 16384),
        ("fp8_block", 4096),
        ("fp8_block", 2880),
        (None, 5120),
    ]
    return [
        NativeCase(operation, format, 2**27 // width // BATCH_SIZE * BATCH_SIZE, width)
        for operation in OPERATIONS
        for format, width in sizes
        if format or operation != "quantize"
    ]
