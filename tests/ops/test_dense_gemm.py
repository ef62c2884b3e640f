"""Tests of the dense GEMM, whose operands are unquantized."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import variants
from bitlane.testing import producer_reference
from bitlane.testing.families.gemm import check
from support import OUTPUT_OPTIONS, GuardedOutput, assert_row_values, assert_same_bits, raises_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def make_operands(m, n, k, device, dtype=torch.bfloat16):
    a, b, c = (torch.randn(shape, device=device) for shape in ((m, k), (n, k), (m, n)))
    return a.to(dtype), (b / k**0.5).to(dtype), c.to(dtype)


def run_and_check(a, b, c, alpha=1.0, beta=1.0, **options):
    a_fp64, b_fp64 = a.double(), b.double()
    expected = alpha * a_fp64 @ b_fp64.T + beta * c.double() + options.get("bias", 0)
    expected = producer_reference.ACTIVATIONS[options.get("activation")](expected)
    result = bitlane.dense_gemm(a, b, c, alpha=alpha, beta=beta, **options)
    check(result, expected, abs(alpha) * a_fp64.abs() @ b_fp64.abs().T + c.abs())
    return result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("split_k", [1, 3, 64])
def test_alpha_beta_and_split_k(dense_device, dtype, split_k):
    guarded = GuardedOutput(333, 272, dense_device, dtype)
    inputs = make_operands(333, 272, 1048, dense_device, dtype)
    run_and_check(*inputs, alpha=0.7, beta=-0.5, split_k=split_k, out=guarded.out)
    guarded.assert_margin_intact()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("split_k", [1, 2])
def test_bias_and_activation(dense_device, activation, split_k):
    a, b, c = make_operands(70, 144, 256, dense_device, torch.float16)
    run_and_check(a, b, c, bias=c[0].clone(), activation=activation, split_k=split_k)


@given(
    dtype=st.sampled_from(DTYPES),
    sizes=st.tuples(st.integers(1, 600), st.integers(1, 70), st.integers(1, 300)),
)
def test_random_shapes(device, dtype, sizes):
    torch.manual_seed(0)
    m, n, k = sizes
    run_and_check(*make_operands(m, 8 * n, k * 16 // dtype.itemsize, device, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", OUTPUT_OPTIONS[1:])
@pytest.mark.parametrize("split_k", [1, 4])
def test_quantized_output_formats(device, dtype, options, split_k):
    """Accumulation of small integers is exact, so the producers' error bounds apply."""
    a, b = (torch.randint(-3, 4, (rows, 520), device=device).to(dtype) for rows in (150, 272))
    bias = torch.randn(272, device=device).to(dtype)
    result = bitlane.dense_gemm(
        a, b, alpha=1 / 64, bias=bias, activation="relu2", split_k=split_k, **options
    )
    producer_reference.check(result, (a.double() @ b.double().T / 64 + bias).relu().square())


def test_c_aliases_out_and_is_ignored_with_zero_beta(device):
    a, b, c = make_operands(40, 64, 64, device)
    expected = bitlane.dense_gemm(a, b, c)
    assert_same_bits(bitlane.dense_gemm(a, b, c, out=c), expected)
    assert_same_bits(bitlane.dense_gemm(a, b, c.fill_(math.nan), beta=0), bitlane.dense_gemm(a, b))


def test_views_and_leading_axes(device):
    a, b, c = make_operands(24, 48, 192, device)
    run_and_check(a[:, 64:].unflatten(0, (2, 12)), b[8:, :128], c[:, 8:].unflatten(0, (2, 12)))


def test_alpha_is_applied_before_downcast(dense_device):
    ones = torch.full((16, 4096), 16.0, device=dense_device).half()
    assert_row_values(bitlane.dense_gemm(ones, ones, alpha=2**-10, split_k=2), [1024] * 16)


def test_nan_affects_only_its_row(dense_device):
    a, b = torch.ones(3, 64, device=dense_device), torch.ones(16, 64, device=dense_device)
    a[1, 5] = math.nan
    assert_row_values(bitlane.dense_gemm(a, b, activation="relu2"), [4096, math.nan, 4096])


@pytest.mark.gpu
def test_offsets_exceed_32_bits():
    a = torch.zeros(2**19 + 128, 4096, dtype=torch.bfloat16, device="cuda")
    a[-1] = 1
    result = bitlane.dense_gemm(a, torch.ones_like(a[:4096]))
    assert_row_values(result[-2:], [0, 4096])


@pytest.mark.gpu
def test_unfused_variant_rejects_quantized_output():
    a, b, _ = make_operands(4, 16, 16, "cuda")
    with variants.forced("gemm", 0), raises_error("variant 0 cannot write a quantized output"):
        bitlane.dense_gemm(a, b, to="fp8_block")


@pytest.mark.parametrize(
    ("make_overrides", "message"),
    [
        (lambda t: {"a": t["a"].double()}, "a must have dtype float32 or float16 or bfloat16"),
        (lambda t: {"b": t["b"].half()}, "b must have dtype bfloat16, got float16"),
        (lambda t: {"a": t["a"][:, :60]}, "dimension -1 of a must be a positive multiple of 8"),
        (lambda t: {"b": t["b"][:12]}, "dimension -2 of b must be a positive multiple of 8"),
        (lambda t: {"b": t["b"][:, :32]}, "b must have shape (32, 64), got (32, 32)"),
        (lambda t: {"b": t["b"].T.contiguous().T}, "b must have contiguous rows"),
        (lambda t: {"c": t["c"][1:]}, "c must have shape (5, 32), got (4, 32)"),
        (lambda t: {"bias": t["a"][0]}, "bias must have shape (32,), got (64,)"),
        (lambda t: {"split_k": 65}, "split_k must be from 1 to 64, got 65"),
        (lambda t: {"split_k": 0}, "split_k must be positive, got 0"),
        (lambda t: {"alpha": math.inf}, "alpha and beta must be finite, got inf and 1"),
        (lambda t: {"bias": t["out"][0]}, "bias must not overlap out"),
    ],
)
def test_invalid_argument_leaves_output_unchanged(device, make_overrides, message):
    arguments = dict(zip("abc", make_operands(5, 32, 64, device), strict=True))
    arguments["out"] = torch.full_like(arguments["c"], 7)
    with raises_error(message):
        bitlane.dense_gemm(**arguments | make_overrides(arguments))
    assert (arguments["out"] == 7).all()
