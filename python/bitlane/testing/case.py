"""The interface of a family's test and benchmark cases, and case and variant selection."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import variants
from ..errors import UnsupportedProblemError

Inputs = tuple[Any, ...]  # Tensors, quantized or not
# Runs the untimed setup of a baseline, and returns the call to time.
Baseline = Callable[[Inputs], Callable[[], Any]]


def copy_inputs(inputs: Inputs) -> Inputs:
    return tuple(item.clone() if isinstance(item, Tensor) else deepcopy(item) for item in inputs)


class WorkflowError(Exception):
    """Terminates a command with a message and a non-zero exit status."""


class Case(ABC):
    """One operator call, with its reference implementation and its baselines."""

    name: str
    bytes_read: int
    bytes_written: int
    # The floating-point operations on the tensor cores, and the dtype of their operands.
    flop_count = 0
    operand_dtype = torch.bfloat16
    # Whether timed calls read their inputs from DRAM. If False, the inputs stay in the L2 cache,
    # like a few rows that the previous kernel wrote.
    uses_cold_l2 = True
    # Whether to time under sustained load, at the GPU's power limit, instead of with cooldowns.
    is_sustained = False

    @abstractmethod
    def make_inputs(self, device: torch.device) -> Inputs: ...

    @abstractmethod
    def run(self, inputs: Inputs, out: Any = None) -> Any:
        """Calls bitlane on `inputs`. `out` is an earlier result to overwrite."""

    def bind(self, inputs: Inputs, out: Any = None) -> Callable[[], Any]:
        """Returns the call that `run` makes, with minimal host overhead from the case itself."""
        return partial(self.run, inputs, out)

    @abstractmethod
    def compute_expected(self, inputs: Inputs) -> Any:
        """Returns the reference for `check` and `compute_error`, without bitlane's kernels."""

    @abstractmethod
    def check(self, result: Any, expected: Any) -> None:
        """Raises `reference.Mismatch` unless every element is within the family's bound."""

    @abstractmethod
    def compute_error(self, result: Any, expected: Any) -> float:
        """Returns the relative error of `result`, which is bitlane's or a baseline's."""

    def get_baselines(self, device: torch.device) -> dict[str, Baseline]:
        """Returns the baselines that are installed and support `device`, by name."""
        return {}


def choose_device(*families: str) -> torch.device:
    """Returns the current GPU if it supports all `families`, and otherwise the CPU. Prints the
    device, and the reason for a CPU fallback."""
    unsupported_reason = next(filter(None, map(variants.obstacle, families)), None)
    if unsupported_reason:
        print(f"Running on the CPU: {unsupported_reason}.")
        return torch.device("cpu")
    print(f"Running on {torch.cuda.get_device_name()}.")
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Selection:
    """A family, with the values of `--variant` and `--case`."""

    family: str
    variant: str | None = None
    case: str = ""

    def __post_init__(self) -> None:
        if self.family not in variants.list_families():
            raise WorkflowError(
                f"family must be one of {variants.list_families()}, got {self.family!r}"
            )
        self.get_variant_numbers()

    def get_variant_numbers(self) -> list[int | None]:
        """Returns the variant numbers to force. None means that the heuristic selects."""
        supported = [variant.number for variant in variants.list_supported_variants(self.family)]
        if self.variant is None:
            return [None]
        if self.variant == "all":
            return [None, *supported]
        if not self.variant.isdecimal() or int(self.variant) not in supported:
            unsupported_reason = variants.obstacle(self.family)
            allowed = (
                f"'all', since {unsupported_reason}"
                if unsupported_reason
                else f"'all' or one of {supported}"
            )
            raise WorkflowError(f"--variant must be {allowed}, got {self.variant!r}")
        return [int(self.variant)]

    @contextmanager
    def force_variant_if_supported(self, number: int | None) -> Iterator[None]:
        """Forces variant `number`, and exits the block early if it does not support a call."""
        with variants.forced(self.family, number), skip_if_unsupported(number):
            yield

    def get_cases(self, suite: str, device: torch.device) -> list[Case]:
        """Returns the matching cases of `suite`: "verify", or "main" or "other" for timing."""
        module = importlib.import_module(f".families.{self.family}", __package__)
        cases: list[Case] = module.cases(suite, device)
        return filter_cases(cases, self.case)


def filter_cases(cases: list[Any], name_filter: str) -> list[Any]:
    """Returns the `cases` whose name contains `name_filter`."""
    matches = [case for case in cases if name_filter in case.name]
    if not matches:
        names = "\n  ".join(dict.fromkeys(case.name for case in cases))
        raise WorkflowError(f"--case must be part of one of these, got {name_filter!r}:\n  {names}")
    return matches


def skip_if_unsupported(number: int | None) -> AbstractContextManager[None]:
    """Exits the block early if the forced variant `number` does not support a call. With None, the
    heuristic selects the variant, and every call must be supported."""
    return nullcontext() if number is None else suppress(UnsupportedProblemError)


def get_variant_label(number: int | None) -> str:
    return "bitlane" if number is None else f"bitlane {number:02}"
