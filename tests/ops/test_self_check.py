"""Tests of Blackwell's self-check, which BITLANE_KERNELS=native also enables on an H100."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bitlane
from bitlane import variants
from support import raises_error

FAULT_INJECTION_LIBRARY = Path(__file__).parents[2] / "build/cmake/bin/libinjected_faults.so"
PRELUDE = """
import os, torch, bitlane
from support import make_constant_operands, make_offsets, raises_error

x, weight = make_constant_operands(2, 256, "cuda")
weight.scales[1] = 2
offsets = make_offsets([128, 128], "cuda")
out = torch.empty(256, 128, dtype=torch.bfloat16, device="cuda")

def run_gemm():
    return bitlane.grouped_linear(x, weight, offsets, out=out)

def is_correct():
    return out[:, 0].tolist() == [128] * 128 + [512] * 128

def run_in_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    graph.replay()
"""


@pytest.fixture
def run_python():
    """Returns a function that runs Python in a new process, where no self-check has run yet."""
    has_hopper = any(
        variant.highest_architecture == 90
        for variant in variants.list_supported_variants("grouped_gemm")
    )
    if not has_hopper or not FAULT_INJECTION_LIBRARY.exists():
        pytest.skip("needs an H100, and the C++ tests to be built")

    def run_subprocess(*arguments, fault="", kernels="native", expected_status=0):
        settings = {
            "LD_PRELOAD": str(FAULT_INJECTION_LIBRARY),
            "PLANTED_FAULT": fault,
            "BITLANE_KERNELS": kernels,
        }
        environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert process.returncode == expected_status, process.stderr
        return process

    return run_subprocess


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [("gemm", "the grouped FP8 GEMM"), ("encoder", "the hardware FP4 conversion")],
)
def test_injected_fault_raises_before_output_is_written(run_python, fault, expected_message):
    script = f"""
run_in_graph(run_gemm)
assert is_correct()
out.zero_()
for attempt in (run_gemm, bitlane.init, lambda: bitlane.quantize(out, "nvfp4")):
    with raises_error("{expected_message}") as failure:
        attempt()
    assert "BITLANE_KERNELS=portable" in str(failure.value)
assert not out.any()
with bitlane.variants.kernels("portable"):
    assert not bitlane.init()
    run_gemm()
assert is_correct()
"""
    run_python("-c", PRELUDE + script, fault=fault)


def test_portable_kernels_avoid_injected_fault(run_python):
    run_python("-c", PRELUDE + "run_gemm()\nassert is_correct()", fault="gemm", kernels="portable")


@pytest.mark.parametrize(
    "check_statement",
    ["run_gemm()", "assert bitlane.init(0)", "run_in_graph(lambda: (bitlane.init(), run_gemm()))"],
)
def test_native_kernel_is_used_after_self_check(run_python, check_statement):
    """A fault injected after the self-check shows whether the native kernel runs."""
    script = f"""
{check_statement}
run_gemm()
assert is_correct()
os.environ["PLANTED_FAULT"] = "gemm"
run_gemm()
assert not is_correct()
out.zero_()
run_in_graph(run_gemm)
assert out.any() and not is_correct()
"""
    run_python("-c", PRELUDE + script)


def test_verify_reports_fault_and_continues(run_python):
    report = run_python(
        "-m", "bitlane", "verify", "grouped_gemm", "moe", fault="gemm", expected_status=1
    )
    assert torch.cuda.get_device_name() in report.stdout
    assert "The self-check FAILED" in report.stdout
    assert "moe: verified" in report.stdout
    assert "grouped_gemm: bitlane 16 is wrong on" in report.stderr


def test_unknown_kernel_set_is_rejected():
    with raises_error("must be auto, portable or native, got 'fast'"):
        variants.kernels("fast").__enter__()
    script = "import bitlane; bitlane.variants.kernels('auto').__enter__()"
    environment = {**os.environ, "BITLANE_KERNELS": "mma"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "BITLANE_KERNELS must be auto, portable or native, got 'mma'" in process.stderr


def test_init_is_no_op_on_cpu():
    assert bitlane.init("cpu") is False
