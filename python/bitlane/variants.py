"""Queries and overrides for the kernel families and variants of this build."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from . import _ops

_BUILD = json.loads(_ops.native.describe_build())
_FAMILIES = {family["name"]: family for family in _BUILD["families"]}
KERNEL_SETS = ("auto", "portable", "native")


@dataclass(frozen=True)
class Variant:
    number: int
    reason: str
    lowest_architecture: int
    highest_architecture: int
    is_built: bool  # False if the build's CUTLASS is too old for it


def get_built_architectures() -> list[int]:
    """Returns the compiled compute capabilities, such as 90. A CPU-only build has none."""
    return list(_BUILD["architectures"])


def get_cutlass_version() -> str:
    """Returns the CUTLASS version of this build, or an empty string for a CPU-only build."""
    return str(_BUILD["cutlass"])


def list_families() -> list[str]:
    return sorted(_FAMILIES)


def list_variants(family: str) -> list[Variant]:
    entries = _ops.get_option("family", family, _FAMILIES)["variants"]
    return [Variant(number, **entry) for number, entry in enumerate(entries)]


def obstacle(family: str) -> str | None:
    """Returns the reason why `family` is unsupported on the current GPU, or None if supported."""
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    return _ops.native.find_obstacle(family, torch.cuda.current_device()) or None


def is_available(device: torch.device | str | int | None = None) -> bool:
    """Returns whether every kernel family supports `device`, by default the current GPU."""
    if not torch.cuda.is_available():
        return False
    ordinal = _get_gpu_ordinal("cuda" if device is None else device)
    if ordinal is None or ordinal >= torch.cuda.device_count():
        return False
    return not any(_ops.native.find_obstacle(family, ordinal) for family in _FAMILIES)


def _get_gpu_ordinal(device: torch.device | str | int) -> int | None:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def list_supported_variants(family: str) -> list[Variant]:
    """Returns the variants of `family` that this build can run on the current GPU."""
    if obstacle(family):
        return []
    ordinal = torch.cuda.current_device()
    return [
        variant
        for variant in list_variants(family)
        if _ops.native.can_run(family, variant.number, ordinal)
    ]


@contextmanager
def forced(family: str, number: int | None) -> Iterator[None]:
    """Forces variant `number` of `family` in all threads. With None, the heuristic selects it."""
    previous = _ops.native.force_variant(family, number)
    try:
        yield
    finally:
        _ops.native.force_variant(family, previous)


@contextmanager
def kernels(name: str) -> Iterator[None]:
    """Overrides BITLANE_KERNELS in all threads. `name` is `"auto"`, `"portable"` or `"native"`."""
    previous = _ops.native.select_kernels(name)
    try:
        yield
    finally:
        _ops.native.select_kernels(previous)


def init(device: torch.device | str | int = "cuda") -> bool:
    """Runs the self-check of Blackwell's native kernels on `device`, and raises if it fails.

    The first eager call on a device also runs the self-check. A CUDA graph that is captured before
    either uses the slower portable kernels. Returns False if `device` needs no self-check.
    """
    ordinal = _get_gpu_ordinal(device)
    return ordinal is not None and bool(_ops.native.init(ordinal))
