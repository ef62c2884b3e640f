"""FP8 GEMMs with the names and signatures of FlashInfer and DeepGEMM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _ops
from .errors import ArgumentError
from .ops.linear import linear
from .quantized_tensor import QuantizedTensor
from .quantized_weight import QuantizedWeight

__all__ = [
    "fp8_fp4_gemm_nt",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "group_gemm_fp8_nt_groupwise_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

Operand = Sequence[Tensor]  # Codes and scales
Recipe = Sequence[int] | None


def group_gemm_fp8_nt_groupwise_contiguous(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indices: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    validate_indices: bool = False,
    *,
    skip_check: bool = False,
) -> Tensor:
    """FlashInfer's grouped FP8 GEMM: `out[m] = a[m] @ b[m_indices[m]].T`, with block scales.

    Args:
        a: float8_e4m3fn `(M, K)`. K must be a multiple of 128.
        b: float8_e4m3fn `(G, N, K)`. N must be a multiple of 128.
        a_scale: float32 `(M, K / 128)`.
        b_scale: float32 `(G, N / 128, K / 128)`.
        m_indices: int32 `(M,)`, in any order. -1 gives a row of zeros, and any other index outside
            [0, G) a row of NaN. The GEMM is fastest if the indices are sorted and change only at
            multiples of 128 rows.
        scale_granularity_mnk: only `(1, 128, 128)`.
        out: bfloat16 `(M, N)`, allocated if omitted.
        out_dtype: only bfloat16. Ignored if `out` is given.
        validate_indices: rejects indices that are out of range, unsorted or unaligned. This
            synchronizes, so it cannot be used during graph capture.
        skip_check: disables `validate_indices`. All other checks remain.
    """
    if tuple(scale_granularity_mnk) != (1, 128, 128):
        raise ArgumentError(
            f"scale_granularity_mnk must be (1, 128, 128), got {scale_granularity_mnk}"
        )
    if out is None:
        if out_dtype not in (None, torch.bfloat16):
            raise ArgumentError(f"out_dtype must be torch.bfloat16, got {out_dtype}")
        # If `a` or `b` has the wrong rank, C++ rejects it before it checks the shape of `out`.
        a_shape, b_shape = a.shape, b.shape
        m, n = (a_shape[0], b_shape[1]) if len(a_shape) == 2 and len(b_shape) == 3 else (0, 0)
        out = a.new_empty(m, n, dtype=torch.bfloat16)
    validate = validate_indices and not skip_check
    _ops.indexed_gemm(a, b, a_scale, b_scale, m_indices, out, validate, False)
    return out


def _check_options(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe, epilogue: object) -> None:
    if epilogue is not None:
        raise ArgumentError(f"epilogue must be None, got {epilogue!r}")
    for name, actual, supported in (
        ("recipe", recipe, (1, 128, 128)),
        ("recipe_a", recipe_a, (1, 128)),
        ("recipe_b", recipe_b, (128, 128)),
    ):
        if actual is not None and tuple(actual) != supported:
            raise ArgumentError(f"{name} must be {supported} or None, got {actual}")


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: None = None,
) -> None:
    """DeepGEMM's dense GEMM: `d = alpha * a @ b.T`, for `a` `(M, K)` and `b` `(N, K)`.

    Each operand is a pair of float8_e4m3fn codes and float32 scales, with 1x128 blocks for `a` and
    128x128 blocks for `b`. Scales may be row-major or column-major. N and K must be multiples of
    16. `c`, `epilogue` and recipes with other block sizes are rejected. As in DeepGEMM on Hopper,
    `compiled_dims` and `disable_ue8m0_cast` do not affect the result: scales are never rounded.
    """
    _check_options(recipe, recipe_a, recipe_b, epilogue)
    if c is not None:
        raise ArgumentError("c must be None, because accumulating into c is not supported")
    weight = QuantizedWeight(b[0], b[1] if alpha is None else b[1].float() * alpha, "fp8_block")
    linear(QuantizedTensor(a[0], a[1], "fp8_block"), weight, out=d)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
) -> None:
    """DeepGEMM's contiguous layout: `d[m] = a[m] @ b[grouped_layout[m]].T`. See `fp8_gemm_nt`.

    `grouped_layout` is int32 `(M,)`, and need not be sorted or aligned. -1 gives a row of zeros.

    With `use_psum_layout`, it is int32 `(G,)` and holds each group's end row, like `offsets` of
    `grouped_linear`. Padding rows between groups are multiplied like any other row, so those that
    are zero in `a` are zero in `d`. `ensure_zero_padding` and `expected_m_for_psum_layout` do not
    affect the result.
    """
    _check_options(recipe, recipe_a, recipe_b, epilogue)
    if use_psum_layout:
        weight = QuantizedWeight(b[0], b[1], "fp8_block")
        linear(QuantizedTensor(a[0], a[1], "fp8_block"), weight, offsets=grouped_layout, out=d)
        return
    if expected_m_for_psum_layout is not None:
        raise ArgumentError(
            "expected_m_for_psum_layout must be None without use_psum_layout, got "
            f"{expected_m_for_psum_layout}"
        )
    _ops.indexed_gemm(a[0], b[0], a[1], b[1], grouped_layout, d, False, True)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: None = None,
) -> None:
    """DeepGEMM's masked layout: `d[g, m] = a[g, m] @ b[g].T`. See `fp8_gemm_nt`.

    Only the first `masked_m[g]` rows of each group are written. `masked_m` is int32 `(G,)`, and is
    read on the device and clamped to [0, M]. `expected_m` is its expected mean, which the heuristic
    uses to select a kernel.
    """
    _check_options(recipe, recipe_a, recipe_b, epilogue)
    _ops.masked_gemm(a[0], b[0], a[1], b[1], masked_m, d, expected_m)


# DeepGEMM's aliases. On Hopper, its `fp8_fp4` functions also accept only FP8.
fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
