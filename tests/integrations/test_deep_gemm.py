"""Tests the DeepGEMM-compatible API."""

import pytest
import torch

from bitlane import gemm
from support import (
    GuardedOutput,
    assert_same_bits,
    check_gemm,
    make_fp8_operands,
    make_int32_tensor,
    raises_error,
)

each_scale_layout = pytest.mark.parametrize("column_major", [False, True])


def get_codes_and_scales(quantized):
    return quantized.codes, quantized.scales


def make_scale_layout(scales, column_major):
    """With `column_major`, copies `scales` to DeepGEMM's layout: columns padded to 16 bytes."""
    if not column_major:
        return scales
    *outer, rows, blocks = scales.shape
    padded = scales.new_full((*outer, blocks, -(-rows // 4) * 4), torch.nan)
    return padded.mT[..., :rows, :].copy_(scales)


@each_scale_layout
def test_dense(device, column_major):
    x, weight = make_fp8_operands(1, 70, 2112, 384, device)
    guarded = GuardedOutput(70, 2112, device)
    a, b = (x.codes, make_scale_layout(x.scales, column_major)), (weight.codes[0], weight.scales[0])
    assert gemm.fp8_gemm_nt(a, b, guarded.out, disable_ue8m0_cast=True) is None
    check_gemm(guarded.out, x, weight, make_int32_tensor([0] * 70, device))
    guarded.assert_margin_intact()


@each_scale_layout
def test_contiguous(device, column_major):
    x, weight = make_fp8_operands(3, 386, 192, 576, device)
    indices = make_int32_tensor([0] * 100 + [-1] * 28 + [2] * 130 + [-1] * 128, device)
    out = torch.full((386, 192), torch.nan, dtype=torch.bfloat16, device=device)
    a = (x.codes, make_scale_layout(x.scales, column_major))
    gemm.m_grouped_fp8_gemm_nt_contiguous(
        a, get_codes_and_scales(weight), out, indices, disable_ue8m0_cast=False
    )
    check_gemm(out, x, weight, indices)


@each_scale_layout
def test_psum_layout(device, column_major):
    """Each group starts at the multiple of 128 rows after the previous group's end."""
    x, weight = make_fp8_operands(4, 512, 192, 576, device)
    indices = make_int32_tensor(
        [0] * 100 + [-1] * 28 + [2] * 130 + [-1] * 126 + [3] + [-1] * 127, device
    )
    x.codes.view(torch.uint8)[indices == -1] = 0
    out = torch.full((512, 192), torch.nan, dtype=torch.bfloat16, device=device)
    gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
        (x.codes, make_scale_layout(x.scales, column_major)),
        get_codes_and_scales(weight),
        out,
        make_int32_tensor([100, 128, 258, 385], device),
        use_psum_layout=True,
        ensure_zero_padding=True,
        expected_m_for_psum_layout=58,
    )
    check_gemm(out, x, weight, indices)


def check_masked_gemm(device, counts, max_m, column_major, expected_m):
    groups = len(counts)
    x, weight = make_fp8_operands(groups, groups * max_m, 272, 1040, device)
    masked_m = make_int32_tensor(counts, device)
    is_valid_row = torch.arange(max_m, device=device) < masked_m[:, None]
    codes, scales = (t.view(groups, max_m, -1) for t in get_codes_and_scales(x))
    a = (codes, make_scale_layout(scales.where(is_valid_row[..., None], torch.nan), column_major))
    out = torch.full((groups, max_m, 272), 7, dtype=torch.bfloat16, device=device)
    gemm.m_grouped_fp8_gemm_nt_masked(a, get_codes_and_scales(weight), out, masked_m, expected_m)

    assert (out[~is_valid_row] == 7).all()
    indices = torch.arange(groups, device=device)[:, None].where(is_valid_row, -1)
    check_gemm(out.where(is_valid_row[..., None], 0).flatten(0, 1), x, weight, indices.flatten())


@each_scale_layout
def test_masked_rows_are_not_written(gemm_device, column_major):
    check_masked_gemm(gemm_device, [0, 150, 1, -5, 2**31 - 1, 129, 64], 150, column_major, 70)


@pytest.mark.parametrize("expected_m", [1, 10**12])
def test_expected_m_does_not_affect_result(device, expected_m):
    check_masked_gemm(device, [(7 * group) % 23 for group in range(161)], 21, True, expected_m)


def test_masked_gemm_aliases_and_empty_input(device):
    x, weight = make_fp8_operands(2, 0, 128, 128, device)
    a = (x.codes.view(2, 0, 128), x.scales.view(2, 0, 1))
    out = torch.empty(2, 0, 128, dtype=torch.bfloat16, device=device)
    gemm.fp8_m_grouped_gemm_nt_masked(
        a, get_codes_and_scales(weight), out, make_int32_tensor([3, 0], device), 1
    )
    assert gemm.m_grouped_fp8_fp4_gemm_nt_masked is gemm.m_grouped_fp8_gemm_nt_masked
    assert gemm.fp8_m_grouped_gemm_nt_masked is gemm.m_grouped_fp8_gemm_nt_masked


def test_options_are_applied_or_rejected(device):
    x, weight = make_fp8_operands(1, 4, 128, 128, device)
    out, other = torch.zeros(2, 4, 128, dtype=torch.bfloat16, device=device)
    dense = (get_codes_and_scales(x), (weight.codes[0], weight.scales[0]))
    indices = make_int32_tensor([0] * 4, device)
    masked = ((x.codes[None], x.scales[None]), get_codes_and_scales(weight), out[None])
    with raises_error("c must be None"):
        gemm.fp8_gemm_nt(*dense, out, c=out)
    with raises_error("recipe must be (1, 128, 128) or None, got (1, 1, 128)"):
        gemm.fp8_gemm_nt(*dense, out, recipe=(1, 1, 128))
    with raises_error("epilogue must be None"):
        gemm.fp8_gemm_nt(*dense, out, epilogue=object())
    with raises_error("expected_m_for_psum_layout must be None without use_psum_layout"):
        gemm.m_grouped_fp8_gemm_nt_contiguous(
            get_codes_and_scales(x),
            get_codes_and_scales(weight),
            out,
            indices,
            expected_m_for_psum_layout=4,
        )
    with raises_error("expected_m must be positive, got 0"):
        gemm.m_grouped_fp8_gemm_nt_masked(*masked, indices[:1], 0)
    with raises_error("masked_m must have shape (1,), got (4,)"):
        gemm.m_grouped_fp8_gemm_nt_masked(*masked, indices, 4)
    with raises_error("a_scale must have dtype float32, got int32"):
        gemm.m_grouped_fp8_gemm_nt_masked(
            (x.codes[None], x.scales[None].int()), *masked[1:], indices[:1], 4
        )
    assert not out.any()

    gemm.fp8_gemm_nt(*dense, out, recipe_a=(1, 128), recipe_b=(128, 128), compiled_dims="")
    gemm.fp8_fp4_gemm_nt(*dense, other, alpha=0.5, epilogue=None)
    assert_same_bits(out / 2, other)
