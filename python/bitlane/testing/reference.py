"""Reference implementations in plain PyTorch, and error bounds. No bitlane kernel is used."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
E4M3_MAX = 448.0
# Tensor core accumulation error, relative to the sum of magnitudes. These bounds assume random
# operands, whose truncation errors mostly cancel. docs/numerics.md has the worst-case bounds.
FP8_ACCUMULATION_ERROR, FP16_ACCUMULATION_ERROR = 2.0**-10, 2.0**-18
TF32_ACCUMULATION_ERROR = 2.0**-10  # Worst case: each operand is rounded to 11 bits


class Mismatch(AssertionError):
    pass


def compute_relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected).norm() / expected.double().norm().clamp_min(1e-300))


def require_within(result: Tensor, expected: Tensor, bound: Tensor | float, label: str) -> None:
    """Raises `Mismatch` unless every element of `result` is within `bound` of `expected`. `result`
    must be NaN exactly where `expected` is."""
    if result.shape != expected.shape:
        raise Mismatch(f"{label} has shape {tuple(result.shape)}, expected {tuple(expected.shape)}")
    result = result.double()
    is_mismatch = ~torch.where(expected.isnan(), result.isnan(), (result - expected).abs() <= bound)
    if is_mismatch.any():
        index = tuple(is_mismatch.nonzero()[0].tolist())
        raise Mismatch(
            f"{int(is_mismatch.sum())} of {is_mismatch.numel()} elements of {label} are out of "
            f"bounds; the first, at {index}, is {float(result[index])}, "
            f"expected {float(expected[index])}"
        )


def expand_scales(scales: Tensor, shape: torch.Size, block_rows: int = 1) -> Tensor:
    """Expands the block `scales` to one scale per element of a tensor of `shape`."""
    scales = scales.repeat_interleave(BLOCK, -1)[..., : shape[-1]]
    if block_rows > 1:
        scales = scales.repeat_interleave(block_rows, -2)[..., : shape[-2], :]
    return scales


def decode_fp8_block(codes: Tensor, scales: Tensor, block_rows: int = 1) -> Tensor:
    return codes.double() * expand_scales(scales.double(), codes.shape, block_rows)


def compute_block_amax(values: Tensor, block_rows: int = 1) -> Tensor:
    padded = F.pad(values.abs(), (0, -values.shape[-1] % BLOCK))
    amax: Tensor = padded.unflatten(-1, (-1, BLOCK)).amax(-1)
    if block_rows > 1:
        amax = F.pad(amax, (0, 0, 0, -amax.shape[-2] % block_rows))
        amax = amax.unflatten(-2, (-1, block_rows)).amax(-2)
    return amax


def encode_fp8_block(values: Tensor, block_rows: int = 1) -> tuple[Tensor, Tensor]:
    """Returns the block-FP8 codes and scales of `values`, by the definition of the format."""
    values = values.float()
    amax = compute_block_amax(values, block_rows)
    # A tensor divisor makes PyTorch divide instead of multiplying by the reciprocal.
    scales = (amax / torch.full_like(amax, E4M3_MAX)).clamp_min(2.0**-126)
    scales = scales.where(amax.isfinite(), torch.nan)
    ratios = values / expand_scales(scales, values.shape, block_rows)
    return ratios.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales


def compute_e4m3_half_ulp(values: Tensor) -> Tensor:
    return (values.abs().clamp(2.0**-6, 256).log2().floor() - 4).exp2()


def check_fp8_block(codes: Tensor, scales: Tensor, expected: Tensor, tolerance: float) -> None:
    """Checks that `codes` and `scales` are the correct rounding of values that differ from
    `expected` by at most `tolerance` times their block's amax."""
    amax = compute_block_amax(expected)
    expected_scales = (amax / E4M3_MAX).clamp_min(2.0**-126).where(amax.isfinite(), torch.nan)
    require_within(scales, expected_scales, expected_scales * (tolerance + 2.0**-24), "the scales")
    ratios = expected / expand_scales(scales.double(), expected.shape)
    require_within(
        codes,
        ratios,
        compute_e4m3_half_ulp(ratios) + E4M3_MAX * (tolerance + 2.0**-24),
        "the codes",
    )


def compute_exact_gemm(
    decode_a: Callable[[Tensor], Tensor],
    decode_b: Callable[[int], Tensor],
    shape: torch.Size,
    groups: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the grouped GEMM in float64, and the same GEMM of the operands' absolute values.

    Row m belongs to group `groups[m]`. `decode_a(rows)` and `decode_b(group)` return float64
    values. `shape` is the weight shape `(G, N, K)`.
    """
    expected = torch.full(
        (len(groups), shape[1]), torch.nan, dtype=torch.float64, device=groups.device
    )
    expected[groups == -1] = 0
    magnitude = torch.zeros_like(expected)
    for group in groups.unique().tolist():
        if 0 <= group < shape[0]:
            rows = (groups == group).nonzero()[:, 0]
            a, b = decode_a(rows), decode_b(group)
            expected[rows] = a @ b.T
            magnitude[rows] = a.abs() @ b.abs().T
    return expected, magnitude


def compute_grouped_gemm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Calls `compute_exact_gemm` on block-FP8 operands."""
    return compute_exact_gemm(
        lambda rows: decode_fp8_block(a[rows], a_scale[rows]),
        lambda group: decode_fp8_block(b[group], b_scale[group], BLOCK),
        b.shape,
        groups,
    )


def convolve(
    x: Tensor,
    filters: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Computes a channels-last convolution as a sum of GEMMs, one per filter tap."""
    x = F.pad(x, [side for size in (0, *reversed(padding)) for side in (size, size)])
    kernel = filters.shape[1:-1]

    def compute_tap(tap: Sequence[int]) -> Tensor:
        window, weights = [slice(None)], filters
        for axis, index in enumerate(tap):
            end = x.shape[axis + 1] - (kernel[axis] - 1 - index) * dilation[axis]
            window.append(slice(index * dilation[axis], end, stride[axis]))
            weights = weights[:, index]
        return x[tuple(window)] @ weights.T

    return functools.reduce(Tensor.add_, map(compute_tap, itertools.product(*map(range, kernel))))


def check_gemm(
    result: Tensor,
    expected: Tensor,
    magnitude: Tensor,
    accumulation_error: float = FP8_ACCUMULATION_ERROR,
) -> None:
    require_within(
        result,
        expected,
        expected.abs() * 2.0**-8 + magnitude * accumulation_error,
        "the GEMM output",
    )
    is_finite = expected.isfinite()
    if is_finite.sum() < 4096:
        return
    result, expected = result[is_finite], expected[is_finite]
    if (error := compute_relative_error(result, expected)) > 2e-3:
        raise Mismatch(f"the GEMM's relative error is {error:.3g}, above 2e-3")
    mean_error = (result.double() - expected.to(result.dtype)).abs().mean()
    if mean_error > 1e-3 * expected.square().mean().sqrt():
        raise Mismatch(f"the GEMM's mean absolute error is {mean_error:.3g}, above 1e-3 of its RMS")
