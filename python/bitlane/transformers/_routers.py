"""Runs softmax routers with `bitlane.route`, where PyTorch needs four or more kernel launches.

A router keeps its class and parameters, because transformers finds it by class to record its
logits.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import Experts, _overrides
from ..ops.moe import MAX_ROUTED_EXPERTS, MAX_ROUTED_TOP_K, route


def fuse_routers(model: nn.Module) -> None:
    for block in model.modules():
        if any(isinstance(child, Experts) for child in block.children()):
            for child in block.children():
                if not _overrides.overrides_forward(child) and (
                    route_options := _detect_route_options(child)
                ):
                    _overrides.set_forward(child, _run_router, _get_settings(child), *route_options)


def _get_settings(router: nn.Module) -> dict[str, Any]:
    """Returns the scalar attributes of `router` at the time that its options were detected."""
    return {
        name: value
        for name, value in vars(router).items()
        if isinstance(value, int | float | str | None) and not name.startswith("_")
    } | {"training": False}


def _run_router(
    router: Any,
    settings: dict[str, Any],
    normalize: bool,
    has_fp32_weights: bool,
    hidden_states: Tensor,
) -> Any:
    for name, value in settings.items():
        if getattr(router, name) != value:
            return type(router).forward(router, hidden_states)
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = F.linear(tokens, router.weight, router._parameters.get("bias"))
    dtype = torch.float32 if has_fp32_weights else logits.dtype
    return logits, *route(logits, router.top_k, normalize=normalize, dtype=dtype)


def _detect_route_options(router: Any) -> tuple[bool, bool] | None:
    """Returns the options with which `_run_router` matches `router` on a test input, or None."""
    tensors, top_k = router.state_dict() if not router._modules else {}, getattr(router, "top_k", 0)
    if (
        tensors.keys() - {"bias"} != {"weight"}
        or not isinstance(top_k, int)
        or not 1 <= top_k <= MAX_ROUTED_TOP_K
        or len(router.weight) > MAX_ROUTED_EXPERTS
    ):
        return None
    make_random = partial(
        torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32
    )
    x = make_random(32, router.weight.shape[-1])
    parameters = {
        name: make_random(t.shape) * 2 / x.shape[-1] ** 0.5 for name, t in tensors.items()
    }
    router_copy = copy.copy(router)
    router_copy.training = False
    try:
        router_copy._parameters = {name: t.bfloat16() for name, t in parameters.items()}
        logits, weights, _ = type(router).forward(router_copy, x.bfloat16())
        router_copy._parameters = parameters
        actual = type(router).forward(router_copy, x)
    except Exception:  # The forward has other arguments or outputs.
        return None
    for normalize in (False, True):
        route_options = normalize, weights.dtype is torch.float32
        fused_output = _run_router(router_copy, {}, *route_options, x)
        if logits.dtype is torch.bfloat16 and all(map(_is_close, actual, fused_output)):
            return route_options
    return None


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    has_same_metadata = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return has_same_metadata and torch.allclose(actual, expected, rtol=1e-5, atol=1e-6)
