"""An unquantized model as the reference for a quantized one with the same weight values.

Rounding activations to FP8 amplifies differences: inputs that differ in their last bits get some
different codes, and after a few layers two correct runs differ by the whole quantization error. So
a tight comparison gives each module of the reference the input that the quantized module had.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..nn import Experts, FeedForward, Linear
from ..nn._fused_linear import FusedLinear
from . import reference


@dataclass(frozen=True)
class Comparison:
    result: Any
    expected: Any
    input_errors: dict[str, float]  # By module name
    output_errors: dict[str, float]  # The maximum over blocks of 128 output columns


def _find_compared_modules(model: nn.Module) -> dict[str, Any]:
    """Returns the quantized modules that replace a module of the reference model."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear | FeedForward | Experts)
        or (isinstance(module, FusedLinear) and not isinstance(module.owner, FeedForward))
    }


def _round_to_fp8(x: Tensor) -> Tensor:
    return reference.decode_fp8_block(*reference.encode_fp8_block(x)).to(x.dtype)


def _run_fp8_experts(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Computes transformers' gated `experts` in float32, with each GEMM's input rounded to FP8."""

    def multiply(rows: Tensor, name: str, expert: int) -> Tensor:
        matrix = getattr(experts, name)[expert].float()
        result: Tensor = _round_to_fp8(rows) @ (matrix if experts.is_transposed else matrix.T)
        return result + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else result

    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, columns = (ids == expert).nonzero(as_tuple=True)
        hidden = experts._apply_gate(multiply(x[tokens].float(), "gate_up_proj", expert))
        weighted_outputs = multiply(hidden, "down_proj", expert) * weights[tokens, columns, None]
        result.index_add_(0, tokens, weighted_outputs)
    return result.to(x.dtype)


@contextmanager
def quantize_activations(reference_model: nn.Module, model: nn.Module) -> Iterator[None]:
    """Makes `reference_model` round to block FP8 wherever `model` does."""
    with ExitStack() as stack:
        for name, module in _find_compared_modules(model).items():
            if getattr(module, "owner", module).format != "fp8_block":
                continue
            original = reference_model.get_submodule(name)
            if isinstance(module, Experts):
                stack.enter_context(
                    patch.object(original, "forward", partial(_run_fp8_experts, original))
                )
            for layer in original.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_pre_hook(lambda _, x: _round_to_fp8(x[0]))
                    stack.enter_context(hook)
        yield


def _get_worst_block_error(actual: Tensor, expected: Tensor) -> float:
    blocks = (tensor.split(reference.BLOCK, -1) for tensor in (actual, expected))
    errors = [reference.compute_relative_error(a, e.double()) for a, e in zip(*blocks, strict=True)]
    return float(torch.tensor(errors).max())  # Unlike the built-in max, this propagates NaN.


def compare_modules(
    model: nn.Module, reference_model: nn.Module, run: Callable[[Any], Any]
) -> Comparison:
    """Calls `run` on both models. Each module of the reference gets the input that its quantized
    counterpart had, and must be called once."""
    calls: dict[str, tuple[Any, Tensor]] = {}
    input_errors, output_errors = {}, {}

    def record_call(name: str, _: nn.Module, arguments: Any, output: Tensor) -> None:
        calls[name] = ([tensor.clone() for tensor in arguments], output.clone())

    def replace_input(name: str, _: nn.Module, arguments: Any) -> Any:
        inputs = [
            recorded.to(argument)
            for recorded, argument in zip(calls[name][0], arguments, strict=True)
        ]
        input_errors[name] = reference.compute_relative_error(inputs[0], arguments[0].double())
        return tuple(inputs)

    def compare_output(name: str, _: nn.Module, __: Any, output: Tensor) -> None:
        output_errors[name] = _get_worst_block_error(calls[name][1].to(output.device), output)

    with ExitStack() as stack, torch.no_grad():
        for name, module in _find_compared_modules(model).items():
            original = reference_model.get_submodule(name)
            stack.enter_context(module.register_forward_hook(partial(record_call, name)))
            stack.enter_context(original.register_forward_pre_hook(partial(replace_input, name)))
            stack.enter_context(original.register_forward_hook(partial(compare_output, name)))
        stack.enter_context(quantize_activations(reference_model, model))
        return Comparison(run(model), run(reference_model), input_errors, output_errors)
