"""A call that exceeds a documented limit is rejected before it accesses tensor data."""

import itertools
import math

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight
from support import FP8, raises_error

ADDRESSES = itertools.count(2**48, 2**42)  # Outside the address range that a process can map


def make_unmapped_tensor(*shape, dtype=torch.bfloat16):
    """Returns a contiguous tensor at an unmapped address, so that any access would crash."""
    tensor, size = torch.empty(0, dtype=dtype), math.prod(shape) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(next(ADDRESSES), tensor.device, size)
    return tensor.set_(storage, 0, shape)


def make_fp8_weight(*shape):
    blocks = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    return QuantizedWeight(
        make_unmapped_tensor(*shape, dtype=FP8),
        make_unmapped_tensor(*blocks, dtype=torch.float32),
        "fp8_block",
    )


def call_activation(*shape):
    return bitlane.activation(
        make_unmapped_tensor(*shape), "silu", out=make_unmapped_tensor(*shape)
    )


def call_moe(tokens=1, top_k=1, experts=1, hidden=128):
    weights = make_fp8_weight(experts, 128, hidden), make_fp8_weight(experts, hidden, 128)
    routing = (
        make_unmapped_tensor(tokens, top_k, dtype=torch.int32),
        make_unmapped_tensor(tokens, top_k),
    )
    x = make_unmapped_tensor(tokens, hidden)
    return bitlane.moe(
        x, *weights, *routing, activation="relu2", out=make_unmapped_tensor(tokens, hidden)
    )


def call_conv2d(x=(1, 40, 40, 8), weight=(8, 1, 1, 8), **conv_options):
    return bitlane.conv2d(
        make_unmapped_tensor(*x),
        make_unmapped_tensor(*weight),
        out=make_unmapped_tensor(*x[:-1], weight[0]),
        **conv_options,
    )


def call_dense_gemm(m, n, **options):
    return bitlane.dense_gemm(
        make_unmapped_tensor(m, 8),
        make_unmapped_tensor(n, 8),
        out=make_unmapped_tensor(m, n),
        **options,
    )


def call_mixed_input_linear(k):
    codes, scales = (
        make_unmapped_tensor(8, k // 2, dtype=torch.uint8),
        make_unmapped_tensor(8, k // 16, dtype=torch.uint8),
    )
    return bitlane.linear(
        make_unmapped_tensor(1, k), QuantizedWeight(codes, scales, "nvfp4", validate=False)
    )


def quantize_narrow_rows():
    rows = 2**28
    out = QuantizedTensor(
        make_unmapped_tensor(rows, 16, dtype=FP8),
        make_unmapped_tensor(rows, 1, dtype=torch.float32),
        "fp8_block",
    )
    return bitlane.quantize(make_unmapped_tensor(rows, 16), "fp8_block", out=out)


LIMITS = {
    "up to 16777216, got shape (1, 16777232)": lambda: call_activation(1, 2**24 + 16),
    "at most 32768 elements": lambda: bitlane.layer_norm(make_unmapped_tensor(1, 32784)),
    "at most 524288 elements in 4 bits": lambda: call_mixed_input_linear(2**19 + 16),
    "at most 1073741824 rows": lambda: call_activation(2**30 + 1, 16),
    "34359738368 elements, got shape": lambda: call_activation(2**23 + 1, 4096),
    "34359738368 elements in rows padded to 128": quantize_narrow_rows,
    "may span at most 1073741823": lambda: bitlane.activation(
        make_unmapped_tensor(2, 2**30)[:, :16], "silu"
    ),
    "8 dimensions": lambda: call_activation(*[1] * 8, 16),
    "4096 channels": lambda: bitlane.channel_norm(
        make_unmapped_tensor(1, 4097, 1, 1, 1), make_unmapped_tensor(4097)
    ),
    "the number of experts must be from 1 to 4096, got 4097": lambda: call_moe(experts=4097),
    "top-k must be from 1 to 4096, got 4097": lambda: call_moe(top_k=4097),
    "tokens must be from 0 to 2097152, got 2097153": lambda: call_moe(2**21 + 1, hidden=4096),
    "tokens must be from 0 to 1048576, got 1048577": lambda: call_moe(2**20 + 1, 8, hidden=4096),
    "b may have at most 2097152 rows": lambda: call_dense_gemm(1, 2**21 + 8),
    "split_k must be from 1 to 64": lambda: call_dense_gemm(1, 8, split_k=65),
    "the size of out may be at most 4294967296": lambda: call_dense_gemm(
        2**16 + 1, 2**15, split_k=2
    ),
    "the kernel must be from 1 to 31, got 32": lambda: call_conv2d(weight=(8, 32, 1, 8)),
    "stride must be from 1 to 1024, got 1025": lambda: call_conv2d(stride=1025),
    "padding must be from 0 to 1024, got 1025": lambda: call_conv2d(padding=1025),
    "dilation must be from 1 to 1024, got 1025": lambda: call_conv2d(dilation=1025),
    "filters must be from 1 to 2097152": lambda: call_conv2d(weight=(2**21 + 8, 1, 1, 8)),
    "weight must be from 1 to 1073741824": lambda: call_conv2d(
        (1, 1, 1, 2**15), (2**15 + 8, 1, 1, 2**15)
    ),
    "with previous, must be from 0 to 1073741824": lambda: call_conv2d((2**17 + 1, 32, 32, 8)),
}


@pytest.mark.parametrize("message", LIMITS)
def test_exceeded_limit_is_rejected(message):
    with raises_error(message):
        LIMITS[message]()
