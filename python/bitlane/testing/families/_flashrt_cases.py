"""Cases for the FlashRT functions, each with 10 rows, 1024 rows and a large input."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import flashrt
from ...quantized_tensor import QuantizedTensor, get_swizzled_size
from .. import producer_reference
from ..case import Baseline, Case, Inputs
from ._producer_case import ProducerCase

# Function name, option, width, and the row count of the large input.
ROW_FUNCTIONS = [
    ("rms_norm_fp4_sfa_fp16", "", 2048, 65536),
    ("residual_add_rms_norm_fp4_sfa_fp16", "", 2048, 32768),
    ("residual_add_rms_norm_fp4_sfa_v2_fp16", "", 2048, 32768),
    ("residual_add_rms_norm_fp4_sfa_v2_fp16", "", 4096, 16384),
    ("residual_add_rms_norm_mul_fp4_sfa_fp16", "", 2048, 32768),
    ("residual_add_rms_norm_quant_nvfp4_swizzled_bf16", "", 2048, 32768),
    ("residual_add_rms_norm_quant_nvfp4_swizzled_bf16", "", 4096, 16384),
    ("silu_mul_fp4_sfa_fp16", "", 4096, 16384),
    ("silu_mul_fp4_sfa_v2_fp16", "", 4096, 16384),
    ("silu_mul_mul_fp4_sfa_v2_fp16", "", 4096, 16384),
    ("gelu_mul_nvfp4_fp16", "", 4096, 16384),
    ("gelu_mul_e0m3_fp16", "", 4096, 16384),
    ("gelu_mul_e0m3_fp16", "use_rht", 4096, 16384),
    ("silu_mul_two_fp4_to_fp4", "", 4096, 65536),
    ("silu_mul_two_mul_fp4_to_fp4", "", 4096, 65536),
    ("relu2_quant_nvfp4_swizzled_fp16", "", 4096, 32768),
    ("adaptive_rms_norm_nvfp4_fp16", "", 1024, 32768),
    ("gated_residual_adaptive_rms_norm_nvfp4_fp16", "", 1024, 16384),
    ("adaptive_rms_norm_nvfp4_bf16", "", 1024, 32768),
    ("adaptive_rms_norm_nvfp4_bf16", "broadcast", 1024, 65536),
    ("gated_residual_adaptive_rms_norm_nvfp4_bf16", "", 1024, 16384),
    ("gated_residual_adaptive_rms_norm_nvfp4_bf16", "broadcast", 1024, 32768),
    ("adaptive_rms_norm_fp8_static_fp16", "", 1024, 32768),
    ("gate_res_ada_rms_norm_quant_fp8_static_fp16", "", 1024, 16384),
    ("adaptive_rms_norm_e0m3_fp16", "", 1024, 32768),
    ("adaptive_rms_norm_e0m3_fp16", "use_rht", 1024, 32768),
    ("gated_residual_adaptive_rms_norm_e0m3_fp16", "", 1024, 16384),
    ("gated_residual_adaptive_rms_norm_e0m3_fp16", "use_rht", 1024, 16384),
    ("layer_norm_fp8_fp16", "", 2048, 65536),
    ("layer_norm_fp8_fp16", "", 1152, 131072),
    ("layer_norm_nvfp4_fp16", "", 2048, 65536),
    ("layer_norm_nvfp4_fp16", "", 1152, 131072),
    ("layer_norm_nvfp4_fp16", "", 4096, 32768),
    ("dequantize_fp4_sfa_fp16", "", 4096, 32768),
    ("quantize_bf16_to_nvfp4_linear", "", 4096, 32768),
]
# Function name, option, and (T, H, W) of the large input.
VIDEO_FUNCTIONS = [
    ("rms_silu_nvfp4_ndhwc_bf16", "", (8, 240, 240)),
    ("bf16_rms_norm_ncdhw", "", (8, 192, 192)),
    ("bf16_rms_silu_ncdhw", "", (8, 192, 192)),
    ("bf16_rms_silu_ncdhw", "caches", (1, 384, 384)),
]
OUTPUTS = (
    "out",
    "normed",
    "packed",
    "out_packed",
    "sfa",
    "out_sfa",
    "sf_swizzled",
    "scale_factors",
    "gate",
)
NATIVE_NAMES = {"gamma": "weight", "beta": "bias", "previous_gate": "residual_gate"}


def _get_input_shape(name: str, shape: tuple[int, ...], option: str) -> tuple[int, ...]:
    rows, width = shape[:2]
    if name.endswith("packed"):
        return rows, width // 2
    if name.endswith("sfa"):
        return (get_swizzled_size(rows, width),)
    if name.endswith("cache"):
        return rows, width, 2, *shape[3:]
    if name in ("weight", "inv_s", "gamma", "beta"):
        return (width,)
    style = (1 if option == "broadcast" else rows, 3 * width)
    return {"merged": (rows, 2 * width), "style": style, "scale": (1,)}.get(name, shape)


class FlashRtCase(ProducerCase):
    def __init__(self, function: str, option: str, shape: tuple[int, ...]) -> None:
        self.function = function
        self.options = {"use_rht": True} if option == "use_rht" else {}
        parameters = inspect.signature(getattr(flashrt, function)).parameters
        names = [
            name
            for name, parameter in parameters.items()
            if parameter.default is inspect.Parameter.empty
        ]
        names += ["prev_cache", "next_cache"] * (option == "caches")
        self.outputs = [name for name in parameters if name in OUTPUTS and name not in names]
        format = "e0m3" if "e0m3" in function else "fp8" if "fp8" in function else "nvfp4"
        element_count = torch.Size(shape).numel()
        super().__init__(
            f"{function}{f'[{option}]' if option else ''}, {' x '.join(map(str, shape))}",
            {name: _get_input_shape(name, shape, option) for name in names},
            torch.bfloat16 if "bf16" in function else torch.float16,
            element_count,
            None if "out" in self.outputs and format != "fp8" else format,
        )
        self.bytes_written += (
            2 * element_count * ("gate" in self.outputs or "normed" in self.outputs)
        )
        if option == "caches":  # Both caches count as inputs, but 1 frame is read and 2 written.
            self.bytes_read -= 6 * element_count // shape[2]
            self.bytes_written += 4 * element_count // shape[2]

    def make_input(self, name: str, device: torch.device) -> Tensor:
        if name == "scale":
            return torch.full((1,), 2.0**-4, device=device)
        return super().make_input(name, device)

    def _call(self, module: Any, inputs: Inputs, out: Any = None) -> dict[str, Tensor]:
        returned = getattr(module, self.function)(
            **self.get_named_inputs(inputs), **self.options, **out or {}
        )
        results = returned if isinstance(returned, tuple) else (returned,)
        returns_residual = results[0] is self.get_named_inputs(inputs).get("residual")
        return dict(zip(self.outputs, results[returns_residual:], strict=False))

    def run(self, inputs: Inputs, out: Any = None) -> dict[str, Tensor]:
        return self._call(flashrt, inputs, out)

    def bind(self, inputs: Inputs, out: Any = None) -> Callable[[], Any]:
        function = getattr(flashrt, self.function)
        return partial(function, **self.get_named_inputs(inputs), **self.options, **out or {})

    def get_output(self, result: dict[str, Tensor]) -> Tensor | QuantizedTensor:
        first, *others = (tensor for name, tensor in result.items() if name != "normed")
        if self.format is None:
            return first
        if self.format == "fp8":
            return QuantizedTensor(first, None, "fp8")
        return QuantizedTensor(first, others[0], self.format, rotated=bool(self.options))

    def compute_expected(self, inputs: Inputs) -> Tensor:
        tensors = {
            NATIVE_NAMES.get(name, name): value
            for name, value in self.get_named_inputs(inputs).items()
        }
        factor = tensors.pop("inv_s", 1) / tensors.pop("scale", 1)

        def decode(prefix: str) -> Tensor:
            return producer_reference.decode(
                QuantizedTensor(tensors[f"{prefix}packed"], tensors[f"{prefix}sfa"], "nvfp4")
            )

        if "x" not in tensors:
            if "merged" not in tensors and "up_sfa" not in tensors:
                return tensors["input"].double() if "input" in tensors else decode("")
            merged = (
                tensors["merged"]
                if "merged" in tensors
                else torch.cat([decode("gate_"), decode("up_")], 1)
            )
            activation = "gelu_tanh" if self.function.startswith(("gelu", "geglu")) else "silu"
            return producer_reference.compute_gated_activation(merged, activation) * factor
        x = tensors.pop("x")
        if "relu2" in self.function:
            return producer_reference.ACTIVATIONS["relu2"](x.double())
        if x.dim() == 5:
            y = producer_reference.compute_norm(
                x.movedim(1, -1), False, 1e-6, weight=tensors["weight"]
            )
            y = producer_reference.ACTIVATIONS["silu" if "silu" in self.function else None](y)
            return y if self.format else y.movedim(-1, 1)
        if "style" in tensors:
            tensors["scale"], tensors["shift"], _ = tensors.pop("style").chunk(3, 1)
        subtract_mean = "layer" in self.function
        eps = 1e-5 if subtract_mean and "fp16" in self.function else 1e-6
        if "normed" in self.outputs:
            tensors["weight"] = 1 + tensors["weight"].double()
        return producer_reference.compute_norm(x, subtract_mean, eps, **tensors) * factor

    def check(self, result: dict[str, Tensor], expected: Tensor) -> None:
        if "normed" in result:  # The codes are quantized from the bfloat16 output.
            producer_reference.check(result["normed"], expected)
            expected = result["normed"].double()
        super().check(result, expected)

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        if device.type != "cuda" or not importlib.util.find_spec("fp4_fused_ops"):
            return {}
        call = partial(self._call, importlib.import_module("fp4_fused_ops"))
        return {"FlashRT": lambda inputs: partial(call, inputs, call(inputs))}


def make_benchmark_cases() -> list[Case]:
    cases: list[Case] = [
        FlashRtCase(function, option, (rows, width))
        for function, option, width, max_rows in ROW_FUNCTIONS
        for rows in (10, 1024, max_rows)
    ]
    return cases + [
        FlashRtCase(function, option, (1, 256, *size))
        for function, option, largest in VIDEO_FUNCTIONS
        for size in ((1, 2, 5), (1, 32, 32), largest)
    ]


def make_small_cases() -> list[Case]:
    """Returns a case for every function and option, with a small unaligned shape."""
    options = {(function, option) for function, option, *_ in ROW_FUNCTIONS + VIDEO_FUNCTIONS}
    options |= {(function, "") for function in flashrt.__all__ if function != "sfa_size_bytes"}
    video_functions = [function for function, *_ in VIDEO_FUNCTIONS]
    return [
        FlashRtCase(
            function, option, (2, 48, 3, 2, 6) if function in video_functions else (37, 208)
        )
        for function, option in sorted(options)
    ]
