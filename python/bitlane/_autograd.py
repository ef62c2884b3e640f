"""Autograd support for non-differentiable operators: backward through their outputs raises.

An operator writes to its output arguments, so autograd treats the call as an in-place operation on
each of them. `record_writes` and `reject_gradient` are themselves operators, so that
`torch.compile` can trace them.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# uint8 tensors cannot require grad. The storage of a uint8 output is therefore tagged with an empty
# tensor that does. The C++ binding reads only the size of this dictionary of tagged storages.
tagged_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
_TAG = "_bitlane_gradient_source"


class _NonDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(output: Tensor, name: str, *inputs: Tensor) -> Tensor:
        return output

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        context.mark_dirty(output)
        _, context.operator_name, *inputs = arguments
        context.shapes = [tensor.shape for tensor in (output, *inputs)]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A compiler traces this function during forward, so the error comes from an operator.
        scalar = torch.ops.bitlane.reject_gradient(gradient, context.operator_name)
        output_gradient, *input_gradients = (scalar.expand(shape) for shape in context.shapes)
        return output_gradient, None, *input_gradients

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> None:
        _reject_gradient(None, context.operator_name)


def _reject_gradient(gradient: Tensor | None, name: str) -> None:
    raise RuntimeError(
        f"bitlane's operator {name} is not differentiable, and a gradient was requested through "
        "it. Detach its inputs, or leave the layers that the gradient crosses unquantized"
    )


def _get_gradient_source(tensor: Tensor) -> Tensor | None:
    """Returns the tensor through which autograd tracks `tensor`, or None if it does not."""
    if tensor.dtype is torch.uint8:
        return getattr(tensor.untyped_storage(), _TAG, None) if torch.is_grad_enabled() else None
    if tensor.requires_grad and torch.is_grad_enabled():
        return tensor
    return None if forward_ad.unpack_dual(tensor).tangent is None else tensor


def _tag_storage(tensor: Tensor, source: Tensor) -> None:
    storage = tensor.untyped_storage()
    setattr(storage, _TAG, source)
    if type(tensor) is Tensor:  # A compiler keeps the storages that it traced with alive.
        key = id(storage)
        tagged_storages[key] = weakref.ref(storage, lambda _: tagged_storages.pop(key, None))


def _record_writes(outputs: Sequence[Tensor], inputs: Sequence[Tensor], name: str) -> None:
    """Records that the operator `name` computes `outputs` from `inputs`."""
    sources = [s for s in map(_get_gradient_source, (*inputs, *outputs)) if s is not None]
    torch.autograd.graph.increment_version(outputs)
    if not sources:
        return
    for output in outputs:
        if output.is_floating_point():
            _NonDifferentiable.apply(output, name, *(s for s in sources if s is not output))
        elif output.dtype is torch.uint8:
            empty = output.new_empty(0, dtype=torch.float32)
            _tag_storage(output, _NonDifferentiable.apply(empty, name, *sources))


def register_operators(library: torch.library.Library) -> None:
    library.define("record_writes(Tensor(a!)[] outputs, Tensor[] inputs, str name) -> ()")
    library.impl("record_writes", _record_writes, "CompositeImplicitAutograd")
    library.define("reject_gradient(Tensor gradient, str name) -> Tensor")
    library.impl("reject_gradient", _reject_gradient, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "bitlane::reject_gradient",
        lambda gradient, _: gradient.new_empty((), dtype=torch.float32),
        lib=library,
    )
