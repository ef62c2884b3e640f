"""Python bindings of the timing harness, which the C++ benchmarks also use."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .._ops import LIBRARY_DIR
from ..testing.case import WorkflowError

_REPLAY_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int)


@cache
def _load_harness() -> ctypes.CDLL:
    return ctypes.CDLL(str(LIBRARY_DIR / "libbitlane_timing.so"))


def _call_harness(name: str, *arguments: Any) -> None:
    function = getattr(_load_harness(), name)
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
        raise WorkflowError(failure.decode())


class Replay:
    """A sequence of calls to repeat: as one CUDA graph on a GPU, and as direct calls on the CPU."""

    def __init__(self, calls: Sequence[Callable[[], Any]], device: torch.device) -> None:
        self.calls = calls
        self._graph = None
        self._result = calls[-1]()  # Warm up: compile and load kernels before the capture.
        if device.type == "cuda":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                self._graph.capture_begin()
                self._call_all()
                self._graph.capture_end()

    def _call_all(self) -> None:
        for call in self.calls:
            self._result = call()

    def __call__(self) -> None:
        self._graph.replay() if self._graph else self._call_all()

    def get_result(self) -> Any:
        """Replays the calls, and returns the result of the last one."""
        self()
        return self._result


def measure(
    replays: Sequence[Replay], device: torch.device, use_cooldown: bool = True
) -> list[float]:
    """Returns the microseconds per call of each of `replays`, which are timed in interleaved runs.
    With `use_cooldown`, the GPU idles before each run."""
    on_gpu = device.type == "cuda"
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if on_gpu else None)
    times = (ctypes.c_double * len(replays))()
    # ctypes would print and discard an exception that a callback raises.
    failures: list[BaseException] = []

    def replay(index: int) -> None:
        try:
            replays[index]()
        except BaseException as failure:
            failures.append(failure)

    _call_harness(
        "bitlane_time", _REPLAY_CALLBACK(replay), len(replays), on_gpu, stream, use_cooldown, times
    )
    if failures:
        raise failures[0]
    return [total / len(replay.calls) for total, replay in zip(times, replays, strict=True)]


def keep_busy(replay: Replay) -> None:
    """Repeats `replay` for one second, so that the GPU clock reaches its sustained frequency."""
    deadline = time.perf_counter() + 1
    while time.perf_counter() < deadline:
        for _ in range(10):
            replay()
        torch.cuda.synchronize()


def measure_bandwidths() -> tuple[float, float]:
    """Returns the current GPU's read bandwidth and copy bandwidth (reads plus writes), in bytes per
    microsecond."""
    read, copy = ctypes.c_double(), ctypes.c_double()
    _call_harness("bitlane_measure_bandwidth", ctypes.byref(read), ctypes.byref(copy))
    return read.value, copy.value


def measure_host_time(call: Callable[[], Any]) -> float:
    """Returns the host time of `call` in microseconds, while the GPU's launch queue is not full."""
    call_count, samples = 20, []
    for _ in range(5):
        torch.cuda.synchronize()
        call()
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        samples.append((time.perf_counter() - start) / call_count * 1e6)
    torch.cuda.synchronize()
    return statistics.median(samples)
