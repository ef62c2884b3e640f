"""Stress test: concurrent threads share a GPU that is under load from another process."""

import mmap
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from bitlane import variants
from calls import CALLS, make_inputs
from support import get_bytes, get_tensors

THREAD_ROW_COUNTS, DURATION_SECONDS = (1, 8, 33, 100, 129, 700, 1999, 8192), 60
GPU_LOAD_SCRIPT = """
import torch
a = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
print("busy", flush=True)
while True:
    (a @ a).sum().item()
"""


@pytest.fixture
def busy_gpu():
    with subprocess.Popen(
        [sys.executable, "-c", GPU_LOAD_SCRIPT], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"busy\n"
            yield
            assert process.poll() is None
        finally:
            process.kill()


def run_all_calls(inputs):
    tensors = get_tensors([call(inputs) for call in CALLS.values()])
    return torch.cat([get_bytes(tensor) for tensor in tensors])


class Worker(threading.Thread):
    def __init__(self, rows, stop_event):
        super().__init__(daemon=True)
        self.inputs, self.stop_event = make_inputs(rows, "cuda"), stop_event
        self.expected = run_all_calls(self.inputs)
        self.iteration_count = 0
        self.error = None

    def run(self):
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                while not self.stop_event.is_set():
                    assert torch.equal(run_all_calls(self.inputs), self.expected)
                    self.iteration_count += 1
        except Exception as error:
            self.error = error


def get_memory_usage():
    """Returns PyTorch's reserved GPU memory and this process's resident set size, in bytes."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.cuda.memory_reserved(), pages * mmap.PAGESIZE


@pytest.mark.gpu
@pytest.mark.usefixtures("busy_gpu")
@pytest.mark.parametrize("kernel_set", ["auto", "native"])
def test_concurrent_calls_are_deterministic_without_hang_or_leak(kernel_set):
    stop_event = threading.Event()
    with variants.kernels(kernel_set):
        workers = [Worker(rows, stop_event) for rows in THREAD_ROW_COUNTS]
        torch.cuda.synchronize()
        for worker in workers:
            worker.start()
        time.sleep(DURATION_SECONDS / 4)
        early_gpu_bytes, early_host_bytes = get_memory_usage()
        early_iteration_counts = [worker.iteration_count for worker in workers]
        time.sleep(DURATION_SECONDS * 3 / 4)
        late_gpu_bytes, late_host_bytes = get_memory_usage()
        stop_event.set()
        for worker in workers:
            worker.join(30)
    assert [(worker.is_alive(), worker.error) for worker in workers] == [(False, None)] * 8
    assert all(
        worker.iteration_count > early_count > 1
        for worker, early_count in zip(workers, early_iteration_counts, strict=True)
    )
    assert late_gpu_bytes == early_gpu_bytes
    assert late_host_bytes - early_host_bytes < 2**23
    print(
        f"{sum(worker.iteration_count for worker in workers) * len(CALLS)} calls, "
        f"{late_host_bytes - early_host_bytes} bytes"
    )
