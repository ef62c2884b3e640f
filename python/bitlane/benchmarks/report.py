"""Writes the results of a benchmark as a Markdown table, a JSON file and a plot."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    relative_error: float


@dataclass(frozen=True)
class Result:
    case: str
    floor_microseconds: float | None
    figures: dict[str, Measurement]  # The others are compared with the first.
    host_microseconds: dict[str, float]

    @property
    def first(self) -> Measurement:
        return next(iter(self.figures.values()))


@dataclass(frozen=True)
class Report:
    family: str
    hardware: str
    results: list[Result]

    @property
    def baselines(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.figures))


def _format_row(result: Result, baselines: list[str]) -> list[str]:
    roofline_time, first = result.floor_microseconds, result.first
    fields = [result.case, f"{roofline_time:.1f}" if roofline_time else "-"]
    fields += [
        f"{result.figures[name].microseconds:.1f}" if name in result.figures else "-"
        for name in baselines
    ]
    roofline_fraction = f"{roofline_time / first.microseconds:.0%}" if roofline_time else "-"
    return [*fields, roofline_fraction, f"{first.relative_error:.1e}"]


def _format_summary(report: Report) -> list[str]:
    lines = []
    first, *others = report.baselines
    for name in others:
        ratios = [
            result.figures[name].microseconds / result.first.microseconds
            for result in report.results
            if name in result.figures
        ]
        lines.append(
            f"- {first} runs at {statistics.geometric_mean(ratios):.2f}x the speed of {name} "
            f"in geometric mean, and {min(ratios):.2f}x at worst."
        )
    for name in report.results[0].host_microseconds:
        times = [result.host_microseconds[name] for result in report.results]
        median = statistics.median(times)
        lines.append(f"- Host time ({name}): median {median:.1f} us, max {max(times):.1f} us.")
    return lines


def format_markdown_table(rows: list[list[str]]) -> list[str]:
    """Returns the lines of a Markdown table. `rows[0]` is the header. The first column is
    left-aligned, and the others are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    separator = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in (rows[0], separator, *rows[1:])
    ]


def format_table(report: Report) -> str:
    rows = [["Case", "Floor", *report.baselines, "Share of limit", "Error"]]
    rows += [_format_row(result, report.baselines) for result in report.results]
    heading = f"{report.family}, in microseconds, on {report.hardware}"
    return "\n".join([heading, "", *format_markdown_table(rows), "", *_format_summary(report), ""])


def plot(report: Report, path: Path) -> None:
    """Plots each implementation's speed as a percentage of the roofline, or of the fastest
    implementation if there is no roofline."""
    from matplotlib.figure import Figure as Canvas  # The import takes about 0.3 s.

    baselines = report.baselines
    canvas = Canvas((9, 1.5 + len(report.results) * (0.1 + 0.09 * len(baselines))), layout="tight")
    axes = canvas.subplots()
    height = 0.8 / len(baselines)
    for index, name in enumerate(baselines):
        rows, percentages = [], []
        for row, result in enumerate(report.results):
            if name in result.figures:
                fastest = min(measurement.microseconds for measurement in result.figures.values())
                min_time = result.floor_microseconds or fastest
                rows.append(row - 0.4 + (index + 0.5) * height)
                percentages.append(100 * min_time / result.figures[name].microseconds)
        axes.barh(rows, percentages, height, label=name)
    has_roofline = report.results[0].floor_microseconds is not None
    axes.axvline(
        100, color="black", linestyle="--", label="hardware floor" if has_roofline else None
    )
    axes.set_yticks(range(len(report.results)), [result.case for result in report.results])
    axes.set_ylim(len(report.results) - 0.5, -0.5)
    axes.set_xlabel(f"Speed, % of the {'hardware limit' if has_roofline else 'fastest'}")
    axes.set_title(f"{report.family} on {report.hardware}", fontsize=9, loc="right")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    canvas.savefig(path, dpi=110)


def write_files(stem: Path, text: str, data: object, save_plot: Callable[[Path], None]) -> None:
    print(f"\n{text}")
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(data, indent=1), encoding="utf-8")
    save_plot(stem.with_suffix(".png"))
    print(f"Wrote {stem}.md, .json and .png")


def write_report(report: Report, stem: Path) -> None:
    write_files(stem, format_table(report), asdict(report), partial(plot, report))
