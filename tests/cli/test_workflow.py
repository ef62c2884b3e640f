"""Tests the command line, and the driver script that each family's entry point runs."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from bitlane import UnsupportedProblemError, cli, variants
from bitlane.benchmarks import nsight, profiling, report
from bitlane.testing.families.grouped_gemm import GroupedCase

ROOT = Path(__file__).parents[2]
WRONG_NORM_LIBRARY = ROOT / "build/cmake/bin/libwrong_norm.so"


def test_info_lists_every_variant(capsys):
    assert cli.main(["info"]) == 0
    output = capsys.readouterr().out
    for family in variants.list_families():
        assert all(
            f"{row.number:02} {row.reason}" in output for row in variants.list_variants(family)
        )


def test_cli_handles_broken_pipe():
    command = [sys.executable, "-m", "bitlane", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 1


def test_demo_reports_device_and_error(capsys):
    assert cli.main(["demo"]) == 0
    output = capsys.readouterr().out
    assert ("Running on the CPU" in output) == bool(variants.obstacle("grouped_gemm"))
    assert "error vs fp32" in output
    assert "PyTorch bf16" in output


@pytest.mark.parametrize("family", variants.list_families())
def test_verify(family, capsys):
    assert cli.main(["verify", family]) == 0
    assert f"{family}: verified" in capsys.readouterr().out
    assert {path.name for path in (ROOT / "scripts/kernels" / family).iterdir()} == {
        f"{family}.sh",
        f"{family}.bat",
    }


def test_bench_writes_table_json_and_plot(tmp_path):
    assert cli.main(["bench", "grouped_gemm", "--case", "K 512", "--out", str(tmp_path)]) == 0
    (result,) = json.loads((tmp_path / "grouped_gemm.json").read_text())["results"]
    assert result["figures"]["bitlane"]["microseconds"] > 0
    assert result["figures"]["bitlane"]["relative_error"] < 2e-3
    assert result["case"] in (tmp_path / "grouped_gemm.md").read_text()
    assert (tmp_path / "grouped_gemm.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_one_wrong_element_fails_and_is_not_timed(command, monkeypatch, tmp_path, capsys):
    run = GroupedCase.run

    def run_with_wrong_element(self, inputs, out=None):
        result = run(self, inputs, out)
        result[3, 5].add_(1)
        return result

    monkeypatch.setattr(GroupedCase, "run", run_with_wrong_element)
    monkeypatch.chdir(tmp_path)
    assert cli.main([command, "grouped_gemm", "--case", "K 512"]) == 1
    assert "the first, at (3, 5)" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "attention"], "family must be one of"),
        (["bench", "producers", "--variant", "99"], "--variant must be"),
        (["bench", "producers", "--case", "nothing"], "--case must be part of"),
    ],
)
def test_invalid_options_are_rejected(arguments, message, capsys):
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="the ctest stub is a shell script")
def test_driver_propagates_verification_exit_status(tmp_path):
    (tmp_path / "ctest").write_text("#!/bin/sh\nexit 8\n")
    (tmp_path / "ctest").chmod(0o755)
    process = subprocess.run(
        [sys.executable, ROOT / "scripts/workflow.py", "producers", "--no-build"],
        env={**os.environ, "PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (8, "== verify\n")


@pytest.mark.skipif(not WRONG_NORM_LIBRARY.exists(), reason="needs the C++ tests to be built")
def test_wrong_kernel_stops_workflow_before_benchmark():
    process = subprocess.run(
        [sys.executable, ROOT / "scripts/workflow.py", "producers", "--no-build"],
        env={**os.environ, "LD_PRELOAD": str(WRONG_NORM_LIBRARY)},
        capture_output=True,
        text=True,
    )
    assert process.returncode > 0
    assert "== verify" in process.stdout
    assert "== bench" not in process.stdout
    assert "norm" in (process.stdout + process.stderr).lower()


def test_profile_rejects_unsupported_case(monkeypatch, capsys):
    def raise_unsupported(self, inputs, out=None):
        raise UnsupportedProblemError(
            "variant 16 does not support an N or K that is not a multiple of 128"
        )

    case = GroupedCase(1, 4, 128, 128)
    monkeypatch.setattr(variants, "obstacle", lambda family: None)
    monkeypatch.setattr(variants, "list_supported_variants", variants.list_variants)
    monkeypatch.setattr(profiling, "_make_first_case", lambda _: (case, case.make_inputs("cpu")))
    monkeypatch.setattr(GroupedCase, "run", raise_unsupported)
    assert cli.main(["profile", "grouped_gemm", "--variant", "16"]) == 1
    output = capsys.readouterr()
    assert f"variant 16 does not support '{case.name}'" in output.err
    assert "Profiling" not in output.out


@pytest.mark.parametrize("options", [[], ["--case", "K 512"]])
def test_verify_reports_variant_that_rejects_every_case(options, monkeypatch, capsys):
    run, forced_numbers = GroupedCase.run, []

    def force_variant(_, number):
        forced_numbers.append(number)
        return nullcontext()

    def reject_variant_1(self, inputs, out=None):
        if forced_numbers[-1] == 1:
            raise UnsupportedProblemError
        return run(self, inputs, out)

    cases = [GroupedCase(1, 4, 128, 512)]
    monkeypatch.setattr("bitlane.testing.families.grouped_gemm.cases", lambda *_: cases)
    monkeypatch.setattr(
        variants, "list_supported_variants", lambda family: variants.list_variants(family)[:2]
    )
    monkeypatch.setattr(variants, "forced", force_variant)
    monkeypatch.setattr(GroupedCase, "run", reject_variant_1)
    assert cli.main(["verify", "grouped_gemm", *options]) == (0 if options else 1)
    output = capsys.readouterr()
    assert "grouped_gemm: verified" not in output.out
    assert (
        "none of the cases: 01" if options else "variant 01 supports none"
    ) in output.out + output.err


def test_cli_prints_unexpected_exceptions_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr("bitlane.cli.info.run", lambda: {}["key"])
    assert cli.main(["info"]) == 1
    assert capsys.readouterr().err == "bitlane info: KeyError: 'key'\n"


def test_summary_reports_geometric_mean_and_worst_ratio():
    def make_result(bitlane_time, baseline_time):
        measurements = {
            "bitlane": report.Measurement(bitlane_time, 0),
            "baseline": report.Measurement(baseline_time, 0),
        }
        return report.Result("case", 1.0, measurements, {})

    text = report.format_table(
        report.Report("family", "GPU", [make_result(2, 16), make_result(4, 2)])
    )
    assert "2.00x the speed of baseline in geometric mean, and 0.50x at worst" in text


@pytest.mark.parametrize(("dram", "bound"), [(91, "DRAM"), (35, "latency")])
def test_profile_summary_names_bottleneck(dram, bound):
    header = ",".join(["Kernel Name", nsight.DURATION, *nsight.UNITS.values()])
    rows = f'{header}\n,us,%,%,%,%,%\n"void kernel<a, b>(c)",12.5,20,{dram},30,10,5\n'
    assert nsight.summarize(rows)[0].startswith(f"kernel: 12.5 us, bound by {bound} (")


@pytest.mark.parametrize("command", ["bench", "bench-models"])
def test_benchmarks_require_matplotlib_before_they_run(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli.main([command, "--out", str(tmp_path / "reports")]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
