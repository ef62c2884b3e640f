"""Writes the Markdown table, JSON file and plot of `bitlane bench-models`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure as Canvas

from .. import report
from .worker import BF16, TUNED_BF16

_COLORS = {BF16: "#b0b0b0", TUNED_BF16: "#707070", "fp8_block": "#2f7fc1", "nvfp4": "#e07b28"}


@dataclass(frozen=True)
class Measurement:
    case: str
    weights: str
    milliseconds: float
    eager_milliseconds: float
    relative_error: float
    memory_share: float


def _compute_speedup(measurement: Measurement, measurements: Sequence[Measurement]) -> float:
    baseline = next(
        other for other in measurements if (other.case, other.weights) == (measurement.case, BF16)
    )
    return baseline.milliseconds / measurement.milliseconds


def _format_row(measurement: Measurement, measurements: Sequence[Measurement]) -> list[str]:
    return [
        f"{measurement.case}, {measurement.weights}",
        f"{measurement.milliseconds:.2f}",
        f"{_compute_speedup(measurement, measurements):.2f}x",
        f"{measurement.eager_milliseconds:.1f}",
        f"{measurement.memory_share:.1%}",
        f"{measurement.relative_error:.1%}",
    ]


def plot(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    cases = list(dict.fromkeys(measurement.case for measurement in measurements))
    canvas = Canvas((9, 3.6), layout="tight")
    axes = canvas.subplots()
    width = 0.84 / len(_COLORS)
    for weights, color in _COLORS.items():
        series = [measurement for measurement in measurements if measurement.weights == weights]
        positions = []
        for measurement in series:
            group = [other for other in measurements if other.case == measurement.case]
            offset = group.index(measurement) - (len(group) - 1) / 2
            positions.append(cases.index(measurement.case) + offset * width)
        heights = [_compute_speedup(measurement, measurements) for measurement in series]
        bars = axes.bar(positions, heights, width, color=color, label=weights)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(cases)), [case.replace(", ", "\n", 1) for case in cases], fontsize=8)
    axes.set_ylabel("Speed, with bf16 as 1")
    axes.set_title(title, fontsize=9, loc="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", fontsize=8, frameon=False)
    canvas.savefig(path, dpi=110)


def write_report(measurements: Sequence[Measurement], device: torch.device, stem: Path) -> None:
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    title = f"transformers {transformers.__version__} with a static cache, on {hardware}"
    rows = [["Case", "Compiled", "Speed-up", "Eager", "Layers' memory", "Error"]]
    rows += [_format_row(measurement, measurements) for measurement in measurements]
    text = "\n".join(
        [f"Milliseconds a step in {title}", "", *report.format_markdown_table(rows), ""]
    )
    data = {"setting": title, "figures": [asdict(measurement) for measurement in measurements]}
    report.write_files(stem, text, data, partial(plot, measurements, title))
