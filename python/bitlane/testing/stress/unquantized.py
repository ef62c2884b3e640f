"""Random calls of the dense GEMM and the convolutions."""

from typing import Any

import torch
import torch.nn.functional as F

from ...ops import conv
from ...ops import dense_gemm as dense_ops
from ...quantized_tensor import FOUR_BIT
from .. import producer_reference
from ..reference import convolve
from .case_generator import ACTIVATIONS, FLOAT_DTYPES, FORMATS, HALF_DTYPES, RandomCaseGenerator


def dense_gemm(rng: RandomCaseGenerator) -> None:
    dtype, quantizes_output, activation = (
        rng.choice(FLOAT_DTYPES),
        rng.bernoulli(0.4),
        rng.choice((None, *ACTIVATIONS)),
    )
    m, n = rng.sample_size(2000), rng.sample_size(2000, 16 if quantizes_output else 8)
    k = rng.sample_size(4096, 16 // dtype.itemsize)
    a, b = (
        rng.sample_small_integers(m, k, dtype=dtype),
        rng.sample_small_integers(n, k, dtype=dtype),
    )
    alpha = 2.0 ** -(k.bit_length() // 2 + 2)
    expected = alpha * a.double() @ b.double().T
    options = rng.sample_output_options((m, n), dtype, FORMATS if quantizes_output else (None,))
    for key, shape in (("c", (m, n)), ("bias", (n,))):
        if rng.bernoulli():
            options[key] = rng.make_input(rng.sample_small_integers(*shape, dtype=dtype) / 4)
            expected += options[key]
    options |= {
        "alpha": alpha,
        "activation": activation,
        "split_k": rng.choice((None, None, 1, 2, 7)),
    }
    result = rng.call(dense_ops.dense_gemm, rng.make_input(a), rng.make_input(b), **options)
    producer_reference.check(result, producer_reference.ACTIVATIONS[activation](expected))


def convolution(rng: RandomCaseGenerator) -> None:
    rank, format = rng.choice((2, 3)), rng.choice((None, None, *FOUR_BIT))
    dtype, activation = rng.choice(HALF_DTYPES), rng.choice((None, "silu"))
    kernel, stride, dilation = ([rng.choice((1, 1, 2, 3)) for _ in range(rank)] for _ in range(3))
    padding = [rng.choice((0, 1, 2)) for _ in range(rank)]
    halos = [
        (size - 1) * axis_dilation for size, axis_dilation in zip(kernel, dilation, strict=True)
    ]
    sizes = [halo + rng.sample_size(48 if rank == 2 else 16) for halo in halos]
    channels, filters = rng.sample_size(200, 16 if format else 8), rng.sample_size(400, 8)
    shape, filter_shape = (rng.sample_size(3), *sizes, channels), (filters, *kernel, channels)
    options: dict[str, Any] = {"stride": stride, "dilation": dilation, "activation": activation}

    x: Any = (
        rng.sample_activations(shape, format)
        if format
        else rng.sample_small_integers(*shape, dtype=dtype)
    )
    if format:
        weight: Any = rng.sample_weight((filters, torch.Size(filter_shape[1:]).numel()), format)
        values, options["kernel_size"] = (
            producer_reference.make_weight_decoder(weight)(0).view(filter_shape),
            kernel,
        )
    else:
        values = rng.sample_small_integers(*filter_shape, dtype=dtype) / 32
        weight = rng.make_input(values, dense=True)
    frames, options["padding"] = producer_reference.decode(x), padding
    if rank == 3 and rng.bernoulli():
        frames, padding[0] = F.pad(frames, (0, 0) * 3 + (halos[0], 0)), 0
        options |= {"causal": True, "padding": padding[1:]}
        supports_previous = shape[0] == 1 or not format or x.layout == "linear"
        if halos[0] and supports_previous and rng.bernoulli():
            previous = rng.sample_small_integers(shape[0], halos[0], *shape[2:], dtype=dtype)
            frames[:, : halos[0]], options["previous"] = (
                previous,
                rng.make_input(previous, dense=True),
            )
    expected = convolve(frames, values.double(), stride, padding, dilation)
    for key, term_shape in (("bias", (filters,)), ("residual", expected.shape)):
        if rng.bernoulli():
            options[key] = rng.make_input(
                rng.sample_small_integers(*term_shape, dtype=dtype), dense=True
            )
            expected += options[key]
    out = rng.make_output(expected.to(dtype), dense=True)
    function = conv.conv2d if rank == 2 else conv.conv3d
    rng.call(function, rng.allocate(x, rng.make_input, dense=True), weight, out=out, **options)
    producer_reference.check(out, producer_reference.ACTIVATIONS[activation](expected))


CASES = [dense_gemm, dense_gemm, convolution, convolution]
