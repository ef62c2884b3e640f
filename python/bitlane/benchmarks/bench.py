"""`bitlane bench`: verifies each case, then times it against its baselines."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..testing import verify
from ..testing.case import (
    Baseline,
    Case,
    Inputs,
    Selection,
    WorkflowError,
    choose_device,
    copy_inputs,
    get_variant_label,
)
from . import report, roofline, timing

COLD_L2_BYTES = 200e6  # The total size of the rotating input copies: four times an H100's L2 cache
GRAPH_MICROSECONDS = 1000
REPLAY_MICROSECONDS = 2000  # The roofline time of one replay, which a timing run repeats
MAX_LAUNCHES = 200


def _make_input_sets(case: Case, inputs: Inputs, roofline_time: float | None) -> list[Inputs]:
    """Returns the copies of `inputs` that successive launches rotate through.

    Weights that stream through the L2 cache once do not evict its other contents. So large inputs
    rotate too, as far as `REPLAY_MICROSECONDS` allows.
    """
    copy_count = 1
    if case.uses_cold_l2 and roofline_time:
        copy_count = max(
            math.ceil(COLD_L2_BYTES / case.bytes_read),
            min(int(REPLAY_MICROSECONDS / roofline_time), 4),
        )
    return [copy_inputs(inputs) for _ in range(min(copy_count, 10 * MAX_LAUNCHES))]


def _make_bitlane_baseline(run: Callable[..., Any]) -> Baseline:
    return lambda inputs: partial(run, inputs, run(inputs))


def _make_replay(
    baseline: Baseline, input_sets: Sequence[Inputs], launch_count: int, device: torch.device
) -> timing.Replay:
    calls = [baseline(inputs) for inputs in input_sets]
    return timing.Replay(calls * math.ceil(launch_count / len(calls)), device)


def _compute_result(baseline: Baseline, inputs: Inputs, device: torch.device) -> Any:
    """Returns the result of one replay on a copy of `inputs`. The copy is restored after the
    warm-up call, which may update a residual in place."""
    copies = copy_inputs(inputs)
    replay = timing.Replay([baseline(copies)], device)
    for copy, original in zip(copies, inputs, strict=True):
        if isinstance(copy, torch.Tensor):
            copy.copy_(original)
    return replay.get_result()


def _time_case(
    case: Case, selection: Selection, compiled: bool, device: torch.device
) -> report.Result:
    on_gpu = device.type == "cuda"
    roofline_time = roofline.measure_roofline(device).get_min_time(case) if on_gpu else None
    launch_count = (
        min(math.ceil(GRAPH_MICROSECONDS / roofline_time), MAX_LAUNCHES) if roofline_time else 1
    )
    torch.manual_seed(0)
    inputs = case.make_inputs(device)
    expected = case.compute_expected(inputs)
    input_sets = _make_input_sets(case, inputs, roofline_time)

    implementations = {
        get_variant_label(number): (number, case.run) for number in selection.get_variant_numbers()
    }
    if compiled:
        torch.compiler.reset()
        implementations["bitlane compiled"] = (
            None,
            torch.compile(case.run, fullgraph=True, dynamic=False),
        )
    replays, errors, host_times = {}, [], {}
    for label, (number, run) in implementations.items():
        with selection.force_variant_if_supported(number):
            output = _compute_result(_make_bitlane_baseline(run), inputs, device)
            verify.check(case, output, expected, label)
            replays[label] = _make_replay(
                _make_bitlane_baseline(run), input_sets, launch_count, device
            )
            errors.append(case.compute_error(output, expected))
        if on_gpu and number is None:
            bind = case.bind if run == case.run else partial(partial, run)
            host_times[label] = timing.measure_host_time(bind(input_sets[-1], run(input_sets[-1])))
            host_times[f"{label}, allocating"] = timing.measure_host_time(bind(input_sets[-1]))
    if not replays:
        raise WorkflowError(f"variant {selection.variant} does not support '{case.name}'")
    for label, baseline in case.get_baselines(device).items():
        replays[label] = _make_replay(baseline, input_sets, launch_count, device)
        errors.append(case.compute_error(_compute_result(baseline, inputs, device), expected))

    if case.is_sustained:
        timing.keep_busy(next(iter(replays.values())))
    use_cooldown = case.flop_count > 0 and not case.is_sustained
    times = timing.measure(list(replays.values()), device, use_cooldown)
    measurements = map(report.Measurement, times, errors)
    return report.Result(
        case.name, roofline_time, dict(zip(replays, measurements, strict=True)), host_times
    )


def run(selection: Selection, suite: str, compiled: bool, output_directory: Path) -> None:
    device = choose_device(selection.family)
    cases = selection.get_cases(suite, device)
    hardware = "CPU"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name()}: {roofline.measure_roofline(device)}"
    results = []
    for index, case in enumerate(cases):
        print(f"[{index + 1}/{len(cases)}] {case.name}", flush=True)
        results.append(_time_case(case, selection, compiled, device))
        torch.cuda.empty_cache()
    name = selection.family if suite == "main" else f"{selection.family}-{suite}"
    report.write_report(report.Report(selection.family, hardware, results), output_directory / name)
