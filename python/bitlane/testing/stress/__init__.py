"""`bitlane stress`: checks random calls of every operator against the reference, with guard bytes
around the buffers."""

from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch

from ... import variants
from ...errors import UnsupportedProblemError
from ..case import WorkflowError, choose_device
from ..reference import Mismatch
from . import producers, quantized_gemm, unquantized
from .case_generator import RandomCaseGenerator
from .guards import Guards

CASES = producers.CASES + quantized_gemm.CASES + unquantized.CASES


@dataclass(frozen=True)
class Options:
    seed: int = 0
    guarded: bool = True
    portable: bool = False  # Use only the variants that every GPU supports


def _choose_variants(
    rng: RandomCaseGenerator, stack: ExitStack, force_probability: float, portable: bool
) -> None:
    """Forces a random variant of each family with probability `force_probability`. Consumes the
    same random numbers on every GPU, so that a case is reproducible on another GPU."""
    kernel_set = "native" if rng.targets_cutlass else rng.choice(("auto", "auto", "portable"))
    stack.enter_context(variants.kernels("portable" if portable else kernel_set))
    for family in variants.list_families():
        is_forced, random_index = rng.bernoulli(force_probability), rng.choice(range(2**16))
        candidates = [
            variant
            for variant in variants.list_supported_variants(family)
            if not portable or variant.lowest_architecture == 80
        ]
        if is_forced and candidates and not rng.targets_cutlass:
            stack.enter_context(
                variants.forced(family, candidates[random_index % len(candidates)].number)
            )


def run_case(number: int, device: torch.device, options: Options) -> None:
    """Runs case `number` with random variants, and again with the heuristic's variants if a forced
    one does not support the call."""

    def run_attempt(force_probability: float) -> None:
        guards = Guards() if options.guarded else None
        rng = RandomCaseGenerator(f"{options.seed} {number}", device, guards)
        with ExitStack() as stack:
            _choose_variants(rng, stack, force_probability, options.portable)
            CASES[number % len(CASES)](rng)
        if guards:
            guards.check()

    with suppress(UnsupportedProblemError):
        return run_attempt(0.7)
    return run_attempt(0)


def run(first: int, count: int, options: Options) -> None:
    if first < 0 or count < 1:
        raise WorkflowError(f"--first must be >= 0 and --cases >= 1, got {first} and {count}")
    device = choose_device(*variants.list_families())
    passed: Counter[str] = Counter()
    for number in range(first, first + count):
        name = CASES[number % len(CASES)].__name__
        try:
            run_case(number, device, options)
            passed[name] += 1
        except Mismatch as mismatch:
            print(f"Case {number}, {name}: {mismatch}", flush=True)
        except RuntimeError as error:  # A CUDA error is sticky: all later cases would fail.
            raise WorkflowError(f"case {number}, {name}, raised: {error}") from error
        if (number - first) % 1000 == 999:
            print(f"  {number - first + 1} of {count}", flush=True)
    print(
        f"{passed.total()} cases passed: " + ", ".join(f"{n} {name}" for name, n in passed.items())
    )
    if passed.total() < count:
        raise WorkflowError(
            f"{count - passed.total()} cases failed. "
            f"Repeat one with --seed {options.seed} --first NUMBER --cases 1"
        )
