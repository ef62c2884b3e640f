import re

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from bitlane.testing import reference
from bitlane.testing.families.grouped_gemm import make_random_operands

FP8 = torch.float8_e4m3fn
# Keyword arguments of a producer for each output format.
OUTPUT_OPTIONS = [
    {},
    {"to": "fp8_block"},
    {"to": "fp8", "global_scale": 0.03},
    {"to": "nvfp4", "global_scale": 1},
    {"to": "nvfp4", "global_scale": "dynamic", "layout": "linear"},
    {"to": "e0m3", "global_scale": 0.01, "rotate": True},
]
indexed_gemm = bitlane.gemm.group_gemm_fp8_nt_groupwise_contiguous


def get_tensors(value):
    if isinstance(value, QuantizedTensor | QuantizedWeight):
        return get_tensors([value.codes, value.scales, getattr(value, "global_scale", None)])
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in get_tensors(item)]
    return [] if value is None else [value]


def get_bytes(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)


def assert_same_bits(actual, expected):
    for left, right in zip(get_tensors(actual), get_tensors(expected), strict=True):
        assert (left.shape, left.dtype) == (right.shape, right.dtype)
        left, right = get_bytes(left).cpu(), get_bytes(right).cpu()
        assert torch.equal(left, right), f"{(left != right).sum()} bytes differ"


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert_same_bits([actual[key] for key in expected], list(expected.values()))


def raises_error(message):
    return pytest.raises(RuntimeError, match=re.escape(message))


def make_int32_tensor(values, device):
    return torch.as_tensor(values, device=device).int()


def make_indices(counts, device, padding_rows=0):
    """Returns the group index of each row, followed by -1 for each of `padding_rows` rows."""
    groups = torch.tensor([*range(len(counts)), -1])
    return make_int32_tensor(
        groups.repeat_interleave(torch.tensor([*counts, padding_rows])), device
    )


def make_offsets(counts, device):
    return torch.tensor(counts).cumsum(0).int().to(device)


def make_fp8_operands(groups, rows, n, k, device):
    a, a_scale, b, b_scale = make_random_operands(groups, rows, n, k, device)
    return QuantizedTensor(a, a_scale, "fp8_block"), QuantizedWeight(b, b_scale, "fp8_block")


def make_constant_operands(groups, rows, device):
    """Returns x = 1 and weight[e] = e + 1 with N = K = 128, so expert e outputs 128 * (e + 1)."""
    with torch.device(device):
        x = QuantizedTensor(torch.ones(rows, 128).to(FP8), torch.ones(rows, 1), "fp8_block")
        codes = torch.arange(1.0, groups + 1)[:, None, None].repeat(1, 128, 128).to(FP8)
        return x, QuantizedWeight(codes, torch.ones(groups, 1, 1), "fp8_block")


def run_indexed_gemm(x, weight, indices, **options):
    return indexed_gemm(x.codes, weight.codes, x.scales, weight.scales, indices, **options)


def check_gemm(result, x, weight, indices):
    expected = reference.compute_grouped_gemm(
        x.codes, x.scales, weight.codes, weight.scales, indices
    )
    reference.check_gemm(result, *expected)


def assert_row_values(result, values):
    expected = torch.tensor(values, dtype=torch.float64, device=result.device)
    reference.require_within(result, expected[:, None].expand(result.shape), 0, "the result")


class GuardedOutput:
    """An output tensor inside a larger buffer, with a margin of sentinel values on every side."""

    SENTINEL = 7.0

    def __init__(self, rows, columns, device, dtype=torch.bfloat16):
        self.buffer = torch.full((rows + 2, columns + 32), self.SENTINEL, device=device).to(dtype)
        self.out = self.buffer[1:-1, 16:-16]

    def assert_margin_intact(self):
        margin = self.buffer.float().clone()
        margin[1:-1, 16:-16] = self.SENTINEL
        assert (margin == self.SENTINEL).all()


def capture_cuda_graph(function):
    """Captures `function` in a CUDA graph. Returns it and the result that each replay updates."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
