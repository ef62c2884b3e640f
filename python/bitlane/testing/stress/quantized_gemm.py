"""Random calls of the GEMMs with quantized weights, and of the MoE layer."""

from typing import Any

import torch
from torch import Tensor

from ... import gemm
from ...ops import linear as linear_ops
from ...ops import moe as moe_ops
from ...quantized_tensor import FOUR_BIT, QuantizedTensor
from .. import moe_reference, producer_reference
from ..producer_reference import compute_exact_gemm
from .case_generator import ACTIVATIONS, FLOAT_DTYPES, FORMATS, HALF_DTYPES, RandomCaseGenerator


def _sample_problem_size(rng: RandomCaseGenerator, n_alignment: int) -> tuple[int, int, int, int]:
    """Returns the group count, the total M, N and K."""
    group_count, is_block_aligned = rng.sample_size(70), rng.targets_cutlass
    n = rng.sample_size(4096 // group_count + 128, 128 if is_block_aligned else n_alignment)
    return (
        group_count,
        rng.sample_size(3000) + 64 * group_count * is_block_aligned,
        n,
        rng.sample_size(4096, 128 if is_block_aligned else 16),
    )


def _sample_offsets(rng: RandomCaseGenerator, group_count: int, m: int) -> tuple[Tensor, Tensor]:
    """Returns group offsets, which may be unsorted or out of range, and each row's group index."""
    offsets = rng.sample_integers(-m // 8, m + m // 8, group_count, dtype=torch.int32)
    offsets = offsets.sort().values if rng.bernoulli(0.8) else offsets
    ends = offsets.cummax(0).values
    indices = torch.bucketize(torch.arange(m).to(ends), ends, right=True)
    return rng.make_input(offsets, 4), indices.where(indices < group_count, -1)


def _sample_fp8_block_input(rng: RandomCaseGenerator, *shape: int) -> QuantizedTensor:
    """Returns guarded block-FP8 activations, whose scales are sometimes column-major."""
    x = rng.sample_activations(shape, "fp8_block")
    guarded: QuantizedTensor = rng.allocate(x, rng.make_input)
    if x.scales is not None and rng.bernoulli(0.25) and not rng.targets_cutlass:
        guarded.scales = rng.make_input(x.scales.mT, 4).mT
    return guarded


def _sample_16_bit_input(
    rng: RandomCaseGenerator, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    x = rng.sample_small_integers(*shape, dtype=dtype)
    x[:, ::128] = 3.5  # This amax makes the values exactly representable in block FP8.
    return rng.make_input(x)


def _sample_input(
    rng: RandomCaseGenerator, shape: tuple[int, int], format: str, rotated: bool
) -> Any:
    if rng.bernoulli(0.35):
        return _sample_16_bit_input(rng, shape, rng.choice(HALF_DTYPES))
    if format == "fp8_block" and rng.bernoulli(0.8):
        return _sample_fp8_block_input(rng, *shape)
    return rng.allocate(
        rng.sample_activations(shape, format.removesuffix("_block"), rotated), rng.make_input
    )


def linear(rng: RandomCaseGenerator) -> None:
    format = rng.choice(("fp8_block", "fp8_block", "nvfp4", "nvfp4", "e0m3"))
    rotated, gated, fused = (
        format in FOUR_BIT and rng.bernoulli(0.2),
        rng.bernoulli(0.3),
        rng.bernoulli(0.6) and not rng.targets_cutlass,
    )
    group_count, m, n, k = _sample_problem_size(rng, 16 if fused or format == "fp8_block" else 8)
    shape: tuple[int, ...] = (group_count, n * (1 + gated), k)
    offsets, indices = _sample_offsets(rng, group_count, m)
    if grouped := rng.bernoulli():
        options: dict[str, Any] = {"offsets": offsets}
    else:
        shape, indices, options = shape[1:], torch.zeros_like(indices), {}
    x, weight = (
        _sample_input(rng, (m, k), format, rotated),
        rng.sample_weight(shape, format, gated, rotated),
    )
    expected, dtype = compute_exact_gemm(x, weight, indices)[0], rng.choice(HALF_DTYPES)
    if rng.bernoulli(0.4):
        bias = rng.sample_small_integers(*shape[:-1], dtype=dtype) / 4
        options["bias"] = rng.make_input(bias)
        expected += bias[indices] * (indices[:, None] >= 0) if grouped else bias

    activation = rng.choice((None, *ACTIVATIONS)) if fused else None
    if gated and activation:
        expected = producer_reference.compute_gated_activation(expected, activation)
    else:
        expected = producer_reference.ACTIVATIONS[activation](expected)
    splits_blocks = gated and not activation and n % 128 != 0
    formats = (None, *FORMATS[: -1 if splits_blocks else None]) if fused else (None,)
    options |= rng.sample_output_options(expected.shape, dtype, formats)
    options["out_dtype"] = None if options["to"] else dtype
    producer_reference.check(
        rng.call(linear_ops.linear, x, weight, activation=activation, **options), expected
    )


def indexed_gemm(rng: RandomCaseGenerator) -> None:
    group_count, m, n, k = _sample_problem_size(rng, 16)
    x, weight = (
        _sample_fp8_block_input(rng, m, k),
        rng.sample_weight((group_count, n, k), "fp8_block"),
    )
    run_length = rng.choice((1, 7, 128))
    runs = rng.sample_integers(-2, group_count, -(-m // run_length), dtype=torch.int32)
    if run_length == 1 or rng.bernoulli(0.7):  # Make the rows of each group contiguous.
        runs = runs.sort(descending=rng.bernoulli()).values
    indices = runs.repeat_interleave(run_length)[:m]
    out = rng.make_output(x.codes.new_empty(m, n, dtype=torch.bfloat16))
    operands = (x.codes, x.scales), (weight.codes, weight.scales)
    rng.call(gemm.m_grouped_fp8_gemm_nt_contiguous, *operands, out, rng.make_input(indices, 4))
    producer_reference.check(out, compute_exact_gemm(x, weight, indices)[0])


def masked_gemm(rng: RandomCaseGenerator) -> None:
    group_count, m, n, k = _sample_problem_size(rng, 16)
    max_m = -(-m // group_count)
    x, weight = (
        _sample_fp8_block_input(rng, group_count, max_m, k),
        rng.sample_weight((group_count, n, k), "fp8_block"),
    )
    counts = rng.sample_integers(-1, max_m + 1, group_count, dtype=torch.int32)
    out = rng.make_output(
        x.codes.new_empty(group_count, max_m, n, dtype=rng.choice(HALF_DTYPES))
    ).fill_(7)
    operands = (x.codes, x.scales), (weight.codes, weight.scales)
    call = gemm.m_grouped_fp8_gemm_nt_masked
    rng.call(
        call,
        *operands,
        out,
        rng.make_input(counts, 4),
        max_m if rng.targets_cutlass else rng.sample_size(2 * max_m),
    )
    indices = torch.arange(group_count, device=rng.device).repeat_interleave(max_m)
    is_valid_row = torch.arange(max_m, device=rng.device)[:, None] < counts[:, None, None]
    producer_reference.check(
        out, compute_exact_gemm(x, weight, indices)[0].view(out.shape).where(is_valid_row, 7)
    )


def moe(rng: RandomCaseGenerator) -> None:
    format, dtype = rng.choice(("fp8_block", "fp8_block", *FOUR_BIT)), rng.choice(HALF_DTYPES)
    activation = rng.choice((*ACTIVATIONS, "swiglu_oai"))
    gated, rotated = (
        activation != "relu2" or rng.bernoulli(),
        format in FOUR_BIT and rng.bernoulli(0.2),
    )
    expert_count, tokens, top_k = rng.sample_size(24), rng.sample_size(1200), rng.sample_size(9)
    hidden, intermediate = rng.sample_size(1500, 16), rng.sample_size(1300, 16)
    gate_up = rng.sample_weight(
        (expert_count, intermediate * (1 + gated), hidden), format, gated, rotated
    )
    down = rng.sample_weight((expert_count, hidden, intermediate), format, rotated=rotated)
    first_expert = rng.choice((0, 0, 5))
    max_expert_id = first_expert + rng.choice((0, expert_count - 1, expert_count + 2))
    index_dtype = rng.choice((torch.int32, torch.int64))
    ids = rng.sample_integers(
        first_expert - rng.bernoulli(), max_expert_id, tokens, top_k, dtype=index_dtype
    )
    routing = rng.make_input(ids, 8), rng.make_input(rng.sample_powers_of_two(tokens, top_k), 4)

    options: dict[str, Any] = {"activation": activation, "first_expert": first_expert}
    if gated and rng.bernoulli(0.3):
        options["limit"] = 1.5
    for key, weight in (("gate_up_bias", gate_up), ("down_bias", down)):
        if rng.bernoulli(0.3):
            options[key] = rng.make_input(
                rng.sample_small_integers(*weight.shape[:2], dtype=dtype) / 4
            )
    x = _sample_16_bit_input(rng, (tokens, hidden), dtype)
    expected = moe_reference.compute_moe(x, gate_up, down, *routing, **options)
    out = rng.make_output(x) if rng.bernoulli() else None
    result = rng.call(moe_ops.moe, x, gate_up, down, *routing, out=out, **options)
    moe_reference.check(result, expected)


def route(rng: RandomCaseGenerator) -> None:
    expert_count, normalize = rng.sample_size(moe_ops.MAX_ROUTED_EXPERTS), rng.bernoulli()
    top_k, dtype = (
        rng.sample_size(min(expert_count, moe_ops.MAX_ROUTED_TOP_K)),
        rng.choice(FLOAT_DTYPES),
    )
    logits = rng.make_input(
        4 * rng.sample_normal(rng.sample_size(600), expert_count, dtype=dtype), dtype.itemsize
    )
    like = logits[:, :top_k]
    out = rng.make_output(like.to(rng.choice(FLOAT_DTYPES)), 4), rng.make_output(like.long(), 8)
    options = {"normalize": normalize, "out": out if rng.bernoulli() else None}
    routing = rng.call(moe_ops.route, logits, top_k, **options)
    moe_reference.check_routing(*routing, logits, normalize)


CASES = [linear, linear, linear, linear, indexed_gemm, indexed_gemm, masked_gemm, moe, moe, route]
