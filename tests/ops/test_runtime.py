"""Tests of every operator's guarantees on streams, CUDA graphs, devices, threads and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bitlane
from bitlane import variants
from calls import CALLS, ROW_CALLS, make_expert_weight, make_fp8_activations, make_inputs
from support import assert_same_bits, capture_cuda_graph, get_tensors, make_offsets


def test_is_available_is_false_for_cpu():
    assert bitlane.is_available("cpu") is False


def test_is_available_is_false_for_out_of_range_ordinal():
    ordinal = torch.cuda.device_count()
    assert bitlane.is_available(ordinal) is False
    assert bitlane.is_available(f"cuda:{ordinal}") is False


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_device", [None, 0, "cuda:0"])
def test_is_available_is_true_for_supported_gpu(gpu_device):
    assert bitlane.is_available(gpu_device) is True


def copy_inputs(inputs, source):
    for name, tensor in inputs.items():
        tensor.copy_(source[name])


@pytest.mark.parametrize(
    "name", [name for name in CALLS if "weight" not in name and "conv3d" not in name]
)
def test_empty_input(device, name):
    results = get_tensors(CALLS[name](make_inputs(0, device)))
    assert results[0].numel() == 0
    assert all(result.numel() == 0 or result.shape == (1,) for result in results)  # Global scales


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROW_CALLS)
def test_empty_input_launches_no_kernel(name):
    inputs = make_inputs(0, "cuda")
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture_cuda_graph(lambda: CALLS[name](inputs))
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_uses_current_stream(name):
    inputs, new_inputs = make_inputs(40, "cuda"), make_inputs(40, "cuda")
    expected = CALLS[name](new_inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        copy_inputs(inputs, new_inputs)
        assert_same_bits(CALLS[name](inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_runs_in_thread_without_cuda_context(name):
    inputs = make_inputs(40, "cuda")
    # Fills PyTorch's allocator cache, so that the thread allocates without a CUDA call.
    CALLS[name](inputs)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(CALLS[name], inputs).result(), CALLS[name](inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CALLS)
def test_uses_device_of_input_tensors(name):
    inputs = make_inputs(40, "cuda:0")
    second_gpu_inputs = {key: tensor.to("cuda:1") for key, tensor in inputs.items()}
    assert_same_bits(CALLS[name](second_gpu_inputs), CALLS[name](inputs))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_graph_replay_depends_only_on_its_tensors(name):
    inputs = make_inputs(8, "cuda")
    graph, result = capture_cuda_graph(lambda: CALLS[name](inputs))
    CALLS[name](make_inputs(8192, "cuda"))
    canaries = [torch.full((2**power,), 7, device="cuda") for power in range(6, 22)]
    for _ in range(3):
        copy_inputs(inputs, make_inputs(8, "cuda"))
        graph.replay()
        assert_same_bits(result, CALLS[name](inputs))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.gpu
def test_graph_replay_with_changed_offsets():
    inputs = make_inputs(8, "cuda")
    offsets = make_offsets([4, 0, 4], "cuda")

    def run_grouped_linear():
        return bitlane.grouped_linear(
            make_fp8_activations(inputs), make_expert_weight(inputs), offsets
        )

    graph, result = capture_cuda_graph(run_grouped_linear)
    for counts in ([0, 8, 0], [1, 1, 6]):
        offsets.copy_(make_offsets(counts, "cuda"))
        graph.replay()
        assert_same_bits(result, run_grouped_linear())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["indexed_gemm", "grouped_linear", "gated_activation", "layer_norm"]
)
def test_allocates_only_output(name):
    inputs = make_inputs(4096, "cuda")
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    # CUTLASS variants allocate a workspace for their per-group tables.
    with variants.kernels("auto" if torch.cuda.get_device_capability() < (10, 0) else "portable"):
        result = get_tensors(CALLS[name](inputs))
    assert torch.cuda.max_memory_allocated() - allocated_before == sum(
        tensor.nbytes for tensor in result
    )


FIRST_CALLS_SCRIPT = """
import torch
from calls import CALLS, make_inputs
from support import assert_same_bits

inputs = make_inputs(1, "cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    first = [call(inputs) for call in CALLS.values()]
graph.replay()
assert_same_bits(first, [call(inputs) for call in CALLS.values()])
for rows in (129, 1999):
    inputs = make_inputs(rows, "cuda")
    for call in CALLS.values():
        call(inputs)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_first_calls_need_no_compiler_and_write_no_files(tmp_path):
    environment = {
        **os.environ,
        "PATH": "",
        "HOME": str(tmp_path),
        "CUDA_CACHE_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run(
        [sys.executable, "-c", FIRST_CALLS_SCRIPT], env=environment, check=True, timeout=120
    )
    assert not list(tmp_path.iterdir())
