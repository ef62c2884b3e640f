"""Random calls of the producers."""

from typing import Any

import torch
from torch import Tensor

from ... import quantize_weight as quantize_weight_operator
from ...ops import norms, producers
from ...quantized_tensor import FOUR_BIT
from .. import producer_reference, reference
from .case_generator import ACTIVATIONS, FLOAT_DTYPES, FORMATS, HALF_DTYPES, RandomCaseGenerator


def _call_and_check(
    rng: RandomCaseGenerator, expected: Tensor, function: Any, *arguments: Any, **options: Any
) -> Any:
    """Calls `function` with a random output format, and checks the result against `expected`. A
    16-bit output has the dtype of the first argument."""
    dtype = getattr(arguments[0], "dtype", torch.bfloat16)
    options |= rng.sample_output_options(expected.shape, dtype, (None, *FORMATS))
    if rng.bernoulli(0.2):
        factors = rng.sample_powers_of_two(expected.shape[-1]).to(rng.choice(FLOAT_DTYPES))
        options["channel_scale"], expected = rng.make_input(factors), expected * factors
    result = rng.call(function, *arguments, **options)
    producer_reference.check(result[0] if "gate" in options else result, expected)
    return result


def _sample_shape(rng: RandomCaseGenerator, max_width: int = 8192) -> tuple[int, int, int]:
    width = rng.sample_size(max_width, 16)
    return rng.choice((1, 1, 3)), rng.sample_size(min(2**20 // width, 1000)), width


def activation(rng: RandomCaseGenerator) -> None:
    x, name = (
        rng.sample_normal(*_sample_shape(rng), dtype=rng.choice(FLOAT_DTYPES)),
        rng.choice(ACTIVATIONS),
    )
    _call_and_check(
        rng,
        producer_reference.ACTIVATIONS[name](x.double()),
        producers.activation,
        rng.make_input(x),
        name,
    )


def gated_activation(rng: RandomCaseGenerator) -> None:
    *outer, width = _sample_shape(rng)
    shapes = [(*outer, width)] * 2 if rng.bernoulli() else [(*outer, 2 * width)]
    format, dtype = rng.choice((None, None, *FOUR_BIT)), rng.choice(HALF_DTYPES)
    name = rng.choice(ACTIVATIONS)
    halves = [
        rng.sample_activations(s, format) if format else rng.sample_normal(*s, dtype=dtype)
        for s in shapes
    ]
    expected = producer_reference.compute_gated_activation(
        torch.cat([*map(producer_reference.decode, halves)], -1), name
    )
    inputs = [rng.allocate(half, rng.make_input) for half in halves]
    _call_and_check(rng, expected, producers.gated_activation, *inputs, activation=name)


def norm(rng: RandomCaseGenerator) -> None:
    batch_size, length, width = _sample_shape(rng, 32768)
    dtype, subtract_mean = rng.choice(HALF_DTYPES), rng.bernoulli()
    x = rng.sample_normal(batch_size, length, width, dtype=dtype)
    terms = {
        name: rng.sample_normal(width, dtype=dtype)
        for name in ("weight", "bias")
        if rng.bernoulli()
    }
    for name in ("residual_gate", "scale", "shift", "gate"):
        if rng.bernoulli(0.3):
            rows = rng.choice(((batch_size, length), (batch_size, 1), ()))
            terms[name] = rng.sample_normal(*rows, width, dtype=dtype)
    inputs = {name: rng.make_input(term) for name, term in terms.items()}
    if "residual_gate" in terms or rng.bernoulli(0.3):
        terms["residual"] = rng.sample_normal(*x.shape, dtype=dtype)
        inputs["residual"] = rng.make_output(x).copy_(terms["residual"])

    expected = producer_reference.compute_norm(x, subtract_mean, 1e-5, **terms)
    function = norms.layer_norm if subtract_mean else norms.rms_norm
    result = _call_and_check(rng, expected, function, rng.make_input(x), eps=1e-5, **inputs)
    if "gate" in terms:
        reference.require_within(result[1], terms["gate"].expand_as(x), 0, "the gate")
    if "residual" in terms:
        producer_reference.check(
            inputs["residual"], x.double() * terms.get("residual_gate", 1) + terms["residual"]
        )


def channel_norm(rng: RandomCaseGenerator) -> None:
    is_channels_last, dtype, name = (
        rng.bernoulli(),
        rng.choice(HALF_DTYPES),
        rng.choice((None, "silu")),
    )
    batch_size, channels = rng.choice((1, 2)), rng.sample_size(1024, 16 if is_channels_last else 1)
    frame = rng.sample_size(24), rng.sample_size(40)
    x = rng.sample_normal(batch_size, channels, rng.choice((1, 2, 5)), *frame, dtype=dtype)
    weight, bias = rng.sample_normal(2, channels, dtype=dtype)
    expected = producer_reference.compute_norm(
        x.movedim(1, -1), False, 1e-6, weight=weight, bias=bias
    )
    expected = producer_reference.ACTIVATIONS[name](expected)
    arguments = [rng.make_input(tensor, dense=True) for tensor in (x, weight, bias)]
    if is_channels_last:
        options = rng.sample_output_options(expected.shape, dtype, FORMATS[:-1])
        producer_reference.check(
            rng.call(norms.channel_norm, *arguments, activation=name, **options), expected
        )
        return
    previous = rng.sample_normal(batch_size, channels, 2, *frame, dtype=dtype)
    cache = rng.make_output(previous, dense=True)
    caches = {"previous_cache": rng.make_input(previous, dense=True), "next_cache": cache}
    result = rng.call(norms.channel_norm, *arguments, activation=name, **caches)
    producer_reference.check(result.movedim(1, -1), expected)
    reference.require_within(cache, torch.cat([previous, result], 2)[:, :, -2:], 0, "the cache")


def dequantize(rng: RandomCaseGenerator) -> None:
    format = rng.choice(FORMATS)
    x = rng.sample_activations(_sample_shape(rng), format, format in FOUR_BIT and rng.bernoulli())
    result = rng.call(rng.allocate(x, rng.make_input).dequantize, rng.choice(FLOAT_DTYPES))
    producer_reference.check(result, producer_reference.decode(x))


def quantize_weight(rng: RandomCaseGenerator) -> None:
    format, gated = rng.choice(("fp8_block", *FOUR_BIT)), rng.bernoulli()
    group_count, n, k = (
        rng.sample_size(4),
        rng.sample_size(600, 16) * (1 + gated),
        rng.sample_size(1200, 16),
    )
    w = rng.sample_normal(group_count, n, k, dtype=rng.choice(FLOAT_DTYPES))
    scale = None if format == "fp8_block" else 1
    weight = rng.call(
        quantize_weight_operator, rng.make_input(w), format, gated, global_scale=scale
    )
    if format == "fp8_block":
        expected = reference.encode_fp8_block(w.view(-1, n // (1 + gated), k), reference.BLOCK)
    else:
        expected = producer_reference.encode_fp4(w, format)
    stored = rng.call(lambda: (weight.codes, weight.scales))
    for name, part, expected_part in zip(
        ("the codes", "the scales"), stored, expected, strict=True
    ):
        actual_bytes, expected_bytes = (
            tensor.view(torch.uint8).flatten() for tensor in (part, expected_part)
        )
        reference.require_within(actual_bytes, expected_bytes, 0, name)
    decoded = torch.stack(
        [*map(producer_reference.make_weight_decoder(weight), range(group_count))]
    )
    producer_reference.check(rng.call(weight.dequantize, rng.choice(FLOAT_DTYPES)), decoded)


CASES = [activation, gated_activation, norm, norm, channel_norm, dequantize, quantize_weight]
