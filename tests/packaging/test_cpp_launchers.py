"""The Python and C++ APIs give bitwise equal results."""

import ctypes
from pathlib import Path

import pytest
import torch

import bitlane
from support import assert_same_bits, get_tensors

LIBRARY = Path(__file__).parents[2] / "build/cmake/bin/libproducers_launchers.so"

# csrc/tests/producers/launchers.cpp makes the same calls, in this order.
CALLS = [
    lambda x, v, **out: bitlane.quantize(x, out.pop("to"), **out),
    lambda x, v, **out: bitlane.activation(x, "relu2", channel_scale=v, **out),
    lambda x, v, **out: bitlane.gated_activation(x, x, activation="gelu_tanh", **out),
    lambda x, v, **out: bitlane.rms_norm(x, v, one_plus_weight=True, scale=x, **out),
    lambda x, v, **out: bitlane.layer_norm(x, v, v, shift=v, **out),
    lambda x, v, **out: bitlane.channel_norm(x.view(1, 208, 1, 1, 36), v, activation="silu", **out),
]


@pytest.mark.skipif(not LIBRARY.exists(), reason="needs the C++ tests to be built")
@pytest.mark.parametrize("case_index", range(len(CALLS)))
def test_cpp_api_is_bitwise_equal(device, case_index):
    x, vector = torch.randn(36, 208, device=device).half(), torch.randn(208, device=device).half()
    expected = CALLS[case_index](x, vector, to="e0m3", rotate=True, global_scale="dynamic")
    result = [torch.zeros_like(tensor) for tensor in get_tensors(expected)]
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, vector, *result)]
    ctypes.CDLL(str(LIBRARY)).launch_producer(case_index, x.get_device(), *pointers)
    assert_same_bits(result, expected)
