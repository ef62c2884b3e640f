"""Skips Dynamo's guards in the decode steps of a compiled `generate`.

On each call, `torch.compile` checks every attribute that its trace read, and then collects every
weight. For a quantized model, that takes about as much host time as the step takes GPU time. If
only library code runs within one `generate`, nothing can modify the model during it, so two
identical steps determine the graph and arguments of the remaining ones.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import CompileConfig, GenerationMixin, PreTrainedModel

from ..nn import _overrides

_LIBRARY_PREFIXES = ("torch.", "transformers.", f"{_overrides.PACKAGE_NAME}.")
_CONSTANT_TYPES = (int, float, str, type(None))
# Each graph call appends the graph, its arguments and its results.
_graph_calls: ContextVar[list[tuple[Any, Any, Any]]] = ContextVar("graph_calls")
_original_get_compiled_call = PreTrainedModel.get_compiled_call


@dataclass(frozen=True)
class _RecordingBackend:
    backend: Any
    mode: str | None
    dynamic: bool | None

    def _make_inner_backend(self) -> Any:
        if self.backend == "inductor":
            return torch._TorchCompileInductorWrapper(self.mode, None, self.dynamic)
        return torch._TorchCompileWrapper(self.backend, self.mode, None, self.dynamic)

    def __call__(self, *traced: Any) -> Callable[..., Any]:
        graph = self._make_inner_backend()(*traced)

        def run_graph(*arguments: Any) -> Any:
            results = graph(*arguments)
            _graph_calls.get([]).append((graph, arguments, results))
            return results

        return run_graph

    def reset(self) -> None:
        self._make_inner_backend().reset()


class _IdentityKey:
    """Compares objects by id, and keeps them alive so that their ids cannot be reused."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self._key = [value if isinstance(value, _CONSTANT_TYPES) else id(value) for value in values]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self._key == other._key


@dataclass(frozen=True)
class _ReplayPlan:
    """A decode step that consists of one graph, whose only result is the logits."""

    graph: Callable[..., Any]
    arguments: _IdentityKey  # Contains None at the index of each input of the step
    input_indices: dict[int, int]  # Maps an index in `arguments` to an index in the inputs
    output_class: type
    other_outputs: dict[str, Any]

    def replay(self, inputs: list[Any]) -> Any:
        arguments = list(self.arguments.values)
        for argument_index, input_index in self.input_indices.items():
            arguments[argument_index] = inputs[input_index]
        return self.output_class(logits=self.graph(*arguments)[0], **self.other_outputs)


def _make_replay_plan(
    graph_calls: list[tuple[Any, Any, Any]], inputs: list[Any], output: Any
) -> _ReplayPlan | None:
    if len(graph_calls) != 1:
        return None
    graph, arguments, results = graph_calls[0]
    other_outputs = {name: value for name, value in output.items() if name != "logits"}
    indices = {id(value): i for i, value in enumerate(inputs) if isinstance(value, Tensor)}
    if (
        [*map(id, results)] != [id(output.logits)]
        or len(indices) != sum(isinstance(value, Tensor) for value in inputs)
        or not all(hasattr(value, "layers") for value in other_outputs.values())
    ):
        return None
    input_indices = {
        i: indices[id(value)] for i, value in enumerate(arguments) if id(value) in indices
    }
    fixed_arguments = [None if i in input_indices else value for i, value in enumerate(arguments)]
    return _ReplayPlan(
        graph, _IdentityKey(fixed_arguments), input_indices, type(output), other_outputs
    )


def _get_guard_key(value: Any) -> Any:
    """Returns the properties of the input `value` that a Dynamo guard could check."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if hasattr(value, "layers"):  # A KV cache. A sliding window counts its tokens in Python.
        state = [item for layer in value.layers for item in vars(layer).values()]
        return id(value), _IdentityKey(state)
    return value if isinstance(value, _CONSTANT_TYPES) else object()


class _GuardSkippingCallable:
    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self._signature: Any = None
        self._plan: _ReplayPlan | None = None
        self._is_confirmed = False

    def __call__(self, **named_inputs: Any) -> Any:
        inputs, structure = pytree.tree_flatten(named_inputs)
        signature = structure, [*map(_get_guard_key, inputs)]
        previous, self._signature = self._signature, signature
        if previous is not None and signature != previous:
            self._plan = None
            return self._compiled(**named_inputs)
        if self._is_confirmed and self._plan is not None:
            return self._plan.replay(inputs)
        graph_calls: list[tuple[Any, Any, Any]] = []
        token = _graph_calls.set(graph_calls)
        try:
            output = self._compiled(**named_inputs)
        finally:
            _graph_calls.reset(token)
        plan = _make_replay_plan(graph_calls, inputs, output)
        self._is_confirmed, self._plan = plan == self._plan, plan
        return output


def enable_guard_skipping(model: nn.Module) -> None:
    """Enables guard skipping for `model` only, and not for others in the process."""
    model.skips_dynamo_guards = True  # type: ignore[assignment]


def _is_library_code(value: Any) -> bool:
    """Returns whether PyTorch, transformers or bitlane defines the function or class of `value`."""
    value = value.func if isinstance(value, partial) else value
    module = getattr(value, "__module__", None) or ""
    return module in ("builtins", "torch") or module.startswith(_LIBRARY_PREFIXES)


def _is_library_object(value: Any) -> bool:
    """Checks `value` and its callable attributes, such as `prefix_allowed_tokens_fn`."""
    attributes = filter(callable, getattr(value, "__dict__", {}).values())
    return value is None or all(map(_is_library_code, chain([value], attributes)))


def _runs_user_code(model: nn.Module, loop_variables: dict[str, Any]) -> bool:
    """Returns whether code that could modify `model` runs in or between the steps of `_sample`."""
    callbacks = [
        *loop_variables["logits_processor"],
        *loop_variables["stopping_criteria"],
        loop_variables["streamer"],
    ]
    return (
        _overrides.has_global_forward_hooks()
        or any(map(_overrides.is_call_customized, model.modules()))
        or not all(map(_is_library_object, chain(callbacks, model.modules())))
    )


def _get_compiled_call(model: Any, compile_config: Any) -> Any:
    config = compile_config or CompileConfig()
    if not getattr(model, "skips_dynamo_guards", False) or config.options:
        return _original_get_compiled_call(model, compile_config)
    backend = _RecordingBackend(config.backend, config.mode, config.dynamic)
    compiled = _original_get_compiled_call(model, replace(config, backend=backend, mode=None))
    # Each `generate` requests a new callable, and its loop discards a step's logits, which frees
    # the CUDA graph for the next step. Other callers may keep the logits, or modify the model.
    caller = sys._getframe(1)
    call_site = caller.f_globals["__name__"], caller.f_code.co_name
    if call_site != (GenerationMixin.__module__, "_sample") or _runs_user_code(
        model, caller.f_locals
    ):
        return compiled
    return _GuardSkippingCallable(compiled)


PreTrainedModel.get_compiled_call = _get_compiled_call
