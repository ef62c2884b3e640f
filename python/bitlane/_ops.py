"""Operator registration. Each operator writes to output arguments and validates them in C++."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _autograd
from .errors import ArgumentError, UnsupportedProblemError

PACKAGE_DIR = Path(__file__).parent
LIBRARY_DIR = PACKAGE_DIR / "lib"


def _check_not_already_loaded() -> None:
    """Raises `ImportError` if the operators are already defined: redefining them would abort the
    process."""
    if hasattr(torch.ops.bitlane, "record_writes"):
        module_names = [name for name in list(sys.modules) if name.endswith("bitlane.lib._native")]
        loaded_path = sys.modules[module_names[0]].__file__ if module_names else "an earlier import"
        raise ImportError(
            f"a process can load only one copy of bitlane, so {PACKAGE_DIR} cannot be loaded after "
            f"{loaded_path}. To use both the package and a kernels directory, export the directory "
            "from that package with `bitlane kernels`"
        )


_check_not_already_loaded()
native = importlib.import_module(".lib._native", __package__)
library = torch.library.Library("bitlane", "FRAGMENT")
_autograd.register_operators(library)

Value = TypeVar("Value")

# An eager call skips the dispatcher, whose boxing costs more than a launch, unless it has a tensor
# subclass, autograd tracks one of its tensors, or one of these observers returns a true value.
_DIRECT_CALL_TYPES = (Tensor, torch.nn.Parameter)
_OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._is_tracing,
)
# A call also uses the dispatcher if one of these module variables differs from the value listed
# here. Reading a variable costs less than calling an observer.
_OBSERVER_FLAGS = (
    (vars(torch.autograd.profiler), "_is_profiler_enabled", False),
    (vars(torch.autograd.forward_ad), "_current_level", -1),
)
native.set_exception_types(ArgumentError, UnsupportedProblemError, torch.OutOfMemoryError)
native.set_torch_interface(
    Tensor.__dlpack_c_exchange_api__,
    _DIRECT_CALL_TYPES,
    _OBSERVERS,
    _OBSERVER_FLAGS,
    torch._C._increment_version,
    _autograd.tagged_storages,
)


def _define_operator(name: str, devices: Sequence[str] = ("CPU", "CUDA")) -> Callable[..., None]:
    """Registers the C++ operator `name` for `devices`, and returns the function that calls it."""
    library.define(f"{name}({native.get_schema(name)}) -> ()")
    for device in devices:
        library.impl(name, native.bind(name, None), device)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"bitlane::{name}", lambda *_: None, lib=library)
    operator = getattr(torch.ops.bitlane, name).default
    record_writes = torch.ops.bitlane.record_writes.default
    # The operator writes to `workspace`, but it is not an output for autograd.
    parameters = [p for p in enumerate(operator._schema.arguments) if p[1].name != "workspace"]
    output_indices = [index for index, parameter in parameters if parameter.is_write]
    input_indices = [index for index, parameter in parameters if not parameter.is_write]

    def dispatch(*arguments: Any) -> None:
        if torch.is_grad_enabled() or not is_dynamo_compiling():
            outputs = [arguments[i] for i in output_indices if isinstance(arguments[i], Tensor)]
            inputs = [arguments[i] for i in input_indices if isinstance(arguments[i], Tensor)]
            record_writes(outputs, inputs, name)
        operator(*arguments)

    call_directly = native.bind(name, dispatch)

    def call_operator(*arguments: Any) -> None:
        (dispatch if is_dynamo_compiling() else call_directly)(*arguments)

    return call_operator


activation = _define_operator("activation")
gated_halves = _define_operator("gated_halves")
gated_pair = _define_operator("gated_pair")
norm = _define_operator("norm")
styled_norm = _define_operator("styled_norm")
channel_norm = _define_operator("channel_norm")
quantize_weight = _define_operator("quantize_weight")
reorder = _define_operator("reorder")
dequantize = _define_operator("dequantize")
dequantize_weight = _define_operator("dequantize_weight")
# `ops/_cpu_gemm.py` registers the CPU kernels of these operators.
linear = _define_operator("linear", ["CUDA"])
indexed_gemm = _define_operator("indexed_gemm", ["CUDA"])
masked_gemm = _define_operator("masked_gemm", ["CUDA"])
moe = _define_operator("moe", ["CUDA"])
route = _define_operator("route", ["CUDA"])
dense_gemm = _define_operator("dense_gemm", ["CUDA"])
conv = _define_operator("conv", ["CUDA"])

# The values of the C++ enum `Activation`.
NO_ACTIVATION, QUICK_GELU = 0, 5
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "relu2": 4}
OPTIONAL_ACTIVATIONS = {None: NO_ACTIVATION} | ACTIVATIONS

# An encoding is one of these format values, plus LINEAR if 4-bit scales are row-major, plus ROTATED
# if the blocks are Hadamard-rotated.
UNQUANTIZED, FP8_BLOCK, FP8, NVFP4, E0M3 = 0, 4, 8, 12, 16
LINEAR, ROTATED = 2, 1
FORMATS = {"fp8_block": FP8_BLOCK, "fp8": FP8, "nvfp4": NVFP4, "e0m3": E0M3}
LAYOUTS = {"swizzled": 0, "linear": LINEAR}

# Sentinel values of the constant global scale argument.
NO_SCALE, DYNAMIC_SCALE = 0.0, -1.0


def get_option(argument: str, name: Any, options: Mapping[Any, Value]) -> Value:
    """Returns `options[name]`. Raises an `ArgumentError` about `argument` if `name` is unknown."""
    if name not in options:
        raise ArgumentError(f"{argument} must be one of {list(options)}, got {name!r}")
    return options[name]
