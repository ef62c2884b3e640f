"""The base class of the cases for the native producers and the FlashRT functions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...quantized_tensor import QuantizedTensor
from .. import producer_reference, reference
from ..case import Case, Inputs

BYTES_PER_VALUE = {None: 2, "fp8": 1, "fp8_block": 1 + 4 / 128, "nvfp4": 9 / 16, "e0m3": 9 / 16}


class ProducerCase(Case):
    """The inputs are random tensors. `shapes` maps each argument name to its shape."""

    def __init__(
        self,
        name: str,
        shapes: Mapping[str, tuple[int, ...]],
        dtype: torch.dtype,
        element_count: int,
        format: str | None,
    ) -> None:
        self.name, self.shapes, self.dtype, self.format = name, shapes, dtype, format
        sizes = {key: torch.Size(shape).numel() for key, shape in shapes.items()}
        self.bytes_read = sum(
            size * self.get_input_dtype(key).itemsize for key, size in sizes.items()
        )
        self.bytes_written = int(element_count * BYTES_PER_VALUE[format]) + 2 * sizes.get(
            "residual", 0
        )
        self.uses_cold_l2 = self.bytes_read > 2**18

    def get_input_dtype(self, name: str) -> torch.dtype:
        return torch.uint8 if name.endswith(("packed", "sfa")) else self.dtype

    def make_input(self, name: str, device: torch.device) -> Tensor:
        shape, dtype = self.shapes[name], self.get_input_dtype(name)
        if dtype is not torch.uint8:
            return torch.randn(shape, dtype=dtype, device=device)
        low, high = (0x20, 0x38) if name.endswith("sfa") else (0, 256)  # Scales from 1/8 to 1
        return torch.randint(low, high, shape, dtype=dtype, device=device)

    def make_inputs(self, device: torch.device) -> Inputs:
        return tuple(self.make_input(name, device) for name in self.shapes)

    def get_named_inputs(self, inputs: Inputs) -> dict[str, Tensor]:
        return dict(zip(self.shapes, inputs, strict=True))

    def get_output(self, result: Any) -> Tensor | QuantizedTensor:
        return result  # type: ignore[no-any-return]

    def check(self, result: Any, expected: Tensor) -> None:
        producer_reference.check(self.get_output(result), expected)

    def compute_error(self, result: Any, expected: Tensor) -> float:
        return reference.compute_relative_error(
            producer_reference.decode(self.get_output(result)), expected
        )
