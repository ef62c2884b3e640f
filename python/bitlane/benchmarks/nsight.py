"""Records a program with Nsight Compute and Nsight Systems, and reports kernel bottlenecks.

The program marks the capture range with `cudaProfilerStart` and `cudaProfilerStop`. This file needs
only the standard library, so that it also runs as a script: `nsight.py STEM COMMAND...`.
"""

import csv
import io
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# The hardware units that can limit a kernel, and the metric for each one's % of peak throughput.
UNITS = {
    "tensor cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "DRAM": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "L2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "L1 and shared memory": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "instruction issue": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
}
DURATION = "gpu__time_duration.sum"
SATURATED_PERCENT = 60


class NsightError(Exception):
    pass


def _find_executable(tool: str) -> str:
    if path := shutil.which(tool):
        return path
    raise NsightError(f"{tool} was not found on PATH")


def _run_command(*command: str | Path) -> str:
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise NsightError(f"{command[0]} failed:\n{process.stdout}{process.stderr}")
    return process.stdout


def summarize(raw_csv: str) -> list[str]:
    """Returns one line per kernel in `raw_csv`, the raw page of an Nsight Compute report."""
    units, *kernels = csv.DictReader(io.StringIO(raw_csv))
    lines = []
    for kernel in kernels:
        utilization = {
            unit: float(kernel[metric].replace(",", "")) for unit, metric in UNITS.items()
        }
        busiest = max(utilization, key=utilization.__getitem__)
        bottleneck = busiest if utilization[busiest] >= SATURATED_PERCENT else "latency"
        name = kernel["Kernel Name"].split("<")[0].split()[-1]
        details = ", ".join(f"{unit} {percent:.0f}%" for unit, percent in utilization.items())
        lines.append(
            f"{name}: {kernel[DURATION]} {units[DURATION]}, bound by {bottleneck} ({details})"
        )
    return lines


def record(stem: Path, command: Sequence[str]) -> None:
    """Profiles `command`, and writes `stem` plus .ncu-rep, .ncu.csv, .nsys-rep and .nsys.csv."""
    ncu, nsys = _find_executable("ncu"), _find_executable("nsys")
    stem.parent.mkdir(parents=True, exist_ok=True)

    metrics = ",".join([DURATION, *UNITS.values()])
    options = f"-f --set detailed --metrics {metrics} --clock-control none --profile-from-start no"
    _run_command(ncu, *options.split(), "--export", stem, *command)
    raw_csv = _run_command(ncu, "--import", f"{stem}.ncu-rep", "--csv", "--page", "raw")
    Path(f"{stem}.ncu.csv").write_text(raw_csv, encoding="utf-8")
    print(*summarize(raw_csv), sep="\n", flush=True)

    options = "profile -f true --trace cuda --sample none --capture-range cudaProfilerApi"
    _run_command(nsys, *options.split(), "--capture-range-end", "stop", "--output", stem, *command)
    options = "stats --quiet --force-export true --report cuda_gpu_trace --format csv"
    trace_csv = _run_command(nsys, *options.split(), f"{stem}.nsys-rep")
    Path(f"{stem}.nsys.csv").write_text(trace_csv, encoding="utf-8")
    print(f"Wrote {stem}.ncu-rep, .ncu.csv, .nsys-rep and .nsys.csv")


if __name__ == "__main__":
    try:
        record(Path(sys.argv[1]), sys.argv[2:])
    except NsightError as error:
        sys.exit(str(error))
