"""`bitlane verify`: checks kernel variants against the reference implementations."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from .. import variants
from ..cli import info
from .case import Case, Selection, WorkflowError, choose_device, copy_inputs, get_variant_label
from .reference import Mismatch


def check(case: Case, result: Any, expected: Any, label: str) -> None:
    try:
        case.check(result, expected)
    except Mismatch as mismatch:
        raise WorkflowError(f"{label} is wrong on '{case.name}': {mismatch}") from None


def _find_failures(selection: Selection) -> list[str]:
    """Checks the selected variant, or all variants, on the cases that each supports. Returns the
    failure messages."""
    device, family = choose_device(selection.family), selection.family
    numbers = replace(selection, variant=selection.variant or "all").get_variant_numbers()
    tested: set[int | None] = set()
    failures: list[str] = []
    for case in selection.get_cases("verify", device):
        torch.manual_seed(0)
        inputs = case.make_inputs(device)
        expected = case.compute_expected(inputs)
        # Keep all results alive, so that none reuses freed memory that holds correct values.
        results, previous_failure_count = {}, len(failures)
        for number in numbers:
            with selection.force_variant_if_supported(number):
                results[number] = case.run(copy_inputs(inputs))
        for number, result in results.items():
            try:
                check(case, result, expected, f"{family}: {get_variant_label(number)}")
            except WorkflowError as failure:
                failures.append(str(failure))
        if results:
            max_error = max(case.compute_error(result, expected) for result in results.values())
            status = "WRONG" if len(failures) > previous_failure_count else "ok"
            print(f"  {status:5} {family}  {case.name:48} error {max_error:.2e}", flush=True)
        tested |= results.keys()
    untested = ", ".join(f"{number:02}" for number in numbers if number not in tested)
    forced = ", ".join(f"{number:02}" for number in numbers if number in tested - {None})
    if untested and (not tested or not selection.case):
        failures.append(
            f"{family}: variant {untested} supports none of these cases and is unverified"
        )
    elif untested and not failures:  # A variant need not support the cases that `--case` selects.
        print(f"{family}: variants {forced} passed. These support none of the cases: {untested}")
    elif not failures:
        print(f"{family}: verified" + (f", with variants {forced}" if forced else ""))
    return failures


def run(selections: Sequence[Selection]) -> None:
    """Verifies all `selections`. Continues after a mismatch, so that the report lists them all."""
    print(info.describe_installation())
    failures = []
    with ExitStack() as stack:
        try:
            if not all(variants.obstacle(selection.family) for selection in selections):
                print(f"The self-check {'passed' if variants.init() else 'is not needed'}.")
        except RuntimeError as error:
            failures.append(str(error))
            print("The self-check FAILED. Below, native GEMMs run only as numbered variants.")
            stack.enter_context(variants.kernels("portable"))
        for selection in selections:
            failures += _find_failures(selection)
    if failures:
        raise WorkflowError("\n".join(failures))
