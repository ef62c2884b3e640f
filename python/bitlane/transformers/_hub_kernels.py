"""Disables Hub kernels for a quantized model, unless the user requests them.

transformers 5.27 downloads kernels for norms and rotary embeddings by default, which fails offline.
A quantizer cannot distinguish that default from a request, so the `from_pretrained` wrapper records
the request.
"""

from contextvars import ContextVar
from functools import wraps
from typing import Any

from transformers import PreTrainedModel

_are_kernels_requested = ContextVar("are_kernels_requested", default=False)


def install_patches() -> None:
    original = PreTrainedModel.from_pretrained.__func__

    @wraps(original)
    def from_pretrained(*arguments: Any, **options: Any) -> Any:
        token = _are_kernels_requested.set(
            bool(options.get("use_kernels") or options.get("kernel_config"))
        )
        try:
            return original(*arguments, **options)
        finally:
            _are_kernels_requested.reset(token)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def disable_hub_kernels(model: Any) -> None:
    """Disables Hub kernels for `model` until `restore_hub_kernels`, unless they were requested."""
    if not _are_kernels_requested.get():
        model.set_use_kernels = lambda *_, **__: None


def restore_hub_kernels(model: Any) -> None:
    vars(model).pop("set_use_kernels", None)
