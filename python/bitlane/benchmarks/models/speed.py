"""`bitlane bench-models`: times whole models in bf16, FP8 and NVFP4.

Compilation takes minutes, but needs little GPU memory while a model's layers share their weights.
So the cases compile in parallel, one process each, and are then timed one at a time at full size.
"""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch

from ...testing.case import choose_device, filter_cases
from . import random_models, speed_report, worker
from .speed_report import Measurement
from .worker import BF16, TUNED_BF16, Case
from .workloads import Decode, Prefill

_PROCESS_BYTES = 7 * 2**30  # The GPU memory of one process during compilation


def _make_cases(device: torch.device) -> list[Case]:
    workloads: Sequence[Decode | Prefill] = (Decode(1), Decode(16), Prefill(4096))
    models = random_models.SIZES
    if device.type == "cpu":
        workloads, models = [Decode(2, 32, 16)], random_models.SMALL_SIZES
    return [
        Case(name, sizes, workload, weights)
        for name, sizes in models.items()
        for workload in workloads
        for weights in (BF16, TUNED_BF16, "fp8_block", "nvfp4")
        if weights != TUNED_BF16 or isinstance(workload, Decode)
    ]


def _measure_batch(cases: Sequence[Case], device: torch.device) -> Iterator[Measurement]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases]
        futures = [
            pool.submit(worker.prepare_case, c, device)
            for pool, c in zip(pools, cases, strict=True)
        ]
        ready = [
            (c, pool, *future.result())
            for c, pool, future in zip(cases, pools, futures, strict=True)
        ]
        # Time the bf16 models last: they need the memory that the other processes free on exit.
        for case, pool, error, memory_fraction in sorted(
            ready, key=lambda item: not item[0].is_quantized
        ):
            times = pool.submit(worker.measure_case, case, device).result()
            pool.shutdown()
            print(f"  {case.name}, {case.weights}: {times[0]:.2f} ms", flush=True)
            yield Measurement(case.name, case.weights, *times, error, memory_fraction)


def run(name_filter: str, output_directory: Path) -> None:
    device = choose_device("grouped_gemm", "packed_gemm", "moe")
    cases = filter_cases(_make_cases(device), name_filter)
    process_count = os.cpu_count() or 1
    if device.type == "cuda":
        process_count = max(1, min(process_count, torch.cuda.mem_get_info()[0] // _PROCESS_BYTES))
    measurements: list[Measurement] = []
    for first in range(0, len(cases), process_count):
        print(
            f"Compiling {len(cases[first : first + process_count])} of {len(cases)} models",
            flush=True,
        )
        measurements += _measure_batch(cases[first : first + process_count], device)
    order = [(case.name, case.weights) for case in cases]
    measurements.sort(key=lambda measurement: order.index((measurement.case, measurement.weights)))
    speed_report.write_report(measurements, device, output_directory / "models")
