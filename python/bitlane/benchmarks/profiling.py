"""`bitlane profile`. When run as a module, this file is the program that the profilers record."""

import sys
from pathlib import Path

import torch

from .. import variants
from ..testing import verify
from ..testing.case import Case, Inputs, Selection, WorkflowError, copy_inputs, get_variant_label
from . import nsight


def _make_first_case(selection: Selection) -> tuple[Case, Inputs]:
    device = torch.device("cuda")
    case = selection.get_cases("main", device)[0]
    torch.manual_seed(0)
    return case, case.make_inputs(device)


def run(selection: Selection, output_directory: Path) -> None:
    if unsupported_reason := variants.obstacle(selection.family):
        raise WorkflowError(f"profiling needs a GPU: {unsupported_reason}")
    case, inputs = _make_first_case(selection)
    expected = case.compute_expected(inputs)
    is_supported = False
    for number in selection.get_variant_numbers():
        with selection.force_variant_if_supported(number):
            verify.check(case, case.run(copy_inputs(inputs)), expected, get_variant_label(number))
            is_supported = True
    if not is_supported:
        raise WorkflowError(f"variant {selection.variant} does not support '{case.name}'")
    print(f"Profiling {selection.family}, {case.name}", flush=True)
    arguments = [selection.family, selection.variant or "", selection.case]
    try:
        nsight.record(
            output_directory / selection.family, [sys.executable, "-m", __name__, *arguments]
        )
    except nsight.NsightError as error:
        raise WorkflowError(str(error)) from None


def _run_profiled_calls(selection: Selection) -> None:
    case, inputs = _make_first_case(selection)
    out = case.run(inputs)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        for number in selection.get_variant_numbers():
            with selection.force_variant_if_supported(number):
                case.run(inputs, out)
        torch.cuda.synchronize()


if __name__ == "__main__":
    _run_profiled_calls(Selection(sys.argv[1], sys.argv[2] or None, sys.argv[3]))
