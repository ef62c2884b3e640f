"""Detects hooks and instance attributes that can change what a module computes."""

from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_NON_FORWARD_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
PACKAGE_NAME = __name__.rsplit(".", 2)[0]


def get_device_hooks(module: nn.Module) -> list[Any]:
    """Returns accelerate's hooks on `module`."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _get_forward_attribute(module: nn.Module) -> str:
    """Returns the name of the forward attribute, which accelerate's hook moves when it wraps it."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def set_forward(module: nn.Module, function: Any, *arguments: Any) -> None:
    """Makes `function(module, *arguments, ...)` the forward of this instance."""
    setattr(module, _get_forward_attribute(module), partial(function, module, *arguments))


def overrides_forward(module: nn.Module) -> bool:
    """Returns whether `module` has a forward other than its class's or one from `set_forward`.

    accelerate's `AlignDevicesHook`, which only moves tensors, does not count.
    """
    attributes = module.__dict__
    if "forward" not in attributes:
        return False
    if "_hf_hook" in attributes and not (
        isinstance(attributes["forward"], partial)
        and attributes["forward"].func.__module__ == "accelerate.hooks"
        and all(type(hook).__name__ == "AlignDevicesHook" for hook in get_device_hooks(module))
    ):
        return True
    forward = attributes[_get_forward_attribute(module)]
    if isinstance(forward, partial):
        return not getattr(forward.func, "__module__", "").startswith(f"{PACKAGE_NAME}.")
    return bool(forward != type(module).forward.__get__(module))


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_call_customized(module: nn.Module) -> bool:
    """Returns whether `module` has its own forward hook or a forward override."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return "forward" in module.__dict__ and overrides_forward(module)


def is_replaceable(module: nn.Module) -> bool:
    """Returns whether replacing `module` would drop no hook or override, in any submodule."""
    return not any(
        is_call_customized(submodule)
        or any(getattr(submodule, name) for name in _NON_FORWARD_HOOKS)
        for submodule in module.modules()
    )
