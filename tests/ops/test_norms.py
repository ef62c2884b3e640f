import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitlane
from bitlane.testing import producer_reference
from support import OUTPUT_OPTIONS, assert_same_bits

NORMS = {False: bitlane.rms_norm, True: bitlane.layer_norm}
MODULATIONS = ["residual_gate", "scale", "shift", "gate"]


def check_norm(x, subtract_mean, terms, options, one_plus_weight=False, channel_scale=None):
    fp64_terms = {name: term.double() for name, term in terms.items()}
    if one_plus_weight:
        fp64_terms["weight"] += 1
    expected = producer_reference.compute_norm(x, subtract_mean, 1e-4, **fp64_terms) * (
        1 if channel_scale is None else channel_scale
    )
    expected_residual = x.float() * terms.get("residual_gate", 1) + terms.get("residual", 0)
    result = NORMS[subtract_mean](
        x,
        eps=1e-4,
        one_plus_weight=one_plus_weight,
        channel_scale=channel_scale,
        **terms,
        **options,
    )
    if "gate" in terms:
        result, gate = result
        assert_same_bits(gate, terms["gate"].expand_as(x))
    if "residual" in terms:
        assert_same_bits(terms["residual"], expected_residual.to(x.dtype))
    producer_reference.check(result, expected)


@settings(max_examples=60)
@given(data=st.data())
def test_random_terms_and_output_formats(producer_device, data):
    def sample_option(options):
        return data.draw(st.sampled_from(options))

    batch_size, length, width = (
        sample_option([1, 3]),
        sample_option([1, 5, 70]),
        sample_option([16, 48, 208, 768, 1152]),
    )
    dtype = sample_option([torch.float16, torch.bfloat16])

    def make_random_tensor(*shape):
        return torch.randn(*shape, width + 8, device=producer_device).to(dtype)[..., 8:]

    names = data.draw(st.sets(st.sampled_from(["weight", "bias", "residual", *MODULATIONS])))
    names |= {"residual"} if "residual_gate" in names else set()
    leading_shapes = {"weight": (), "bias": (), "residual": (batch_size, length)}
    modulation_shapes = [(batch_size, length), (batch_size, 1), (1, 1), ()]
    terms = {
        name: make_random_tensor(
            *leading_shapes[name] if name in leading_shapes else sample_option(modulation_shapes)
        )
        for name in sorted(names)
    }
    channel_scale_dtype = sample_option([None, None, torch.float16, torch.bfloat16, torch.float32])
    check_norm(
        make_random_tensor(batch_size, length),
        sample_option([False, True]),
        terms,
        sample_option(OUTPUT_OPTIONS),
        "weight" in names and sample_option([False, True]),
        channel_scale_dtype and torch.rand(width, device=producer_device).to(channel_scale_dtype),
    )


@pytest.mark.parametrize("subtract_mean", NORMS)
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("width", [16, 768, 1152, 2880, 5120, 8208, 16384, 24592, 32768])
def test_widths(device, subtract_mean, has_residual, width):
    x, residual = torch.randn(
        2, 70 if device == "cpu" else 2**25 // width, width, device=device
    ).half()
    terms = {"weight": x[0].clone(), **({"residual": residual} if has_residual else {})}
    check_norm(x, subtract_mean, terms, {"to": "nvfp4", "global_scale": 0.01})


def test_equivalent_per_batch_scale_shapes(producer_device):
    x = torch.randn(3, 40, 64, device=producer_device).half()
    scale = torch.randn(3, 64, device=producer_device).half()
    expected = bitlane.layer_norm(x, scale=scale[:, None])
    assert_same_bits(bitlane.layer_norm(x, scale=scale), expected)
    assert_same_bits(bitlane.layer_norm(x, scale=scale[:, None].expand_as(x)), expected)
    assert_same_bits(bitlane.layer_norm(x.flatten(0, 1), scale=scale), expected.flatten(0, 1))


def test_layer_norm_is_stable_with_large_mean(producer_device):
    x = (1000 + torch.randn(4, 1024, device=producer_device)).half()
    torch.testing.assert_close(
        bitlane.layer_norm(x).double(),
        producer_reference.compute_norm(x, True, 1e-5),
        rtol=2e-3,
        atol=2e-4,
    )


@pytest.mark.parametrize("subtract_mean", NORMS)
@pytest.mark.parametrize("options", OUTPUT_OPTIONS)
def test_nan_affects_only_its_row(producer_device, subtract_mean, options):
    x = torch.zeros(5, 208, device=producer_device).bfloat16()
    x[2, 207] = math.nan
    values = producer_reference.decode(NORMS[subtract_mean](x, **options))
    assert values[2].isnan().all()
    assert (values[[0, 1, 3, 4]] == 0).all()


def test_residual_mutation_under_compile(device):
    def add(residual, x):
        bitlane.rms_norm(x, residual=residual, to="nvfp4", global_scale="dynamic")
        return residual

    residual = torch.ones(4, 64, device=device).half()
    assert (torch.compile(add, fullgraph=True)(residual, 2 * residual) == 3).all()


@pytest.mark.gpu("producers")
@pytest.mark.parametrize("has_residual", [False, True])
def test_row_offsets_exceed_32_bits(has_residual):
    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()

    def run_norm(rows):
        residual = rows.clone() if has_residual else None
        return bitlane.rms_norm(rows, residual=residual, to="nvfp4", global_scale=1)

    full_result, tail_result = run_norm(x), run_norm(x[-128:])
    assert not full_result.codes[:-128].any()
    tail_slice = bitlane.QuantizedTensor(
        full_result.codes[-128:], full_result.scales[-len(tail_result.scales) :], "nvfp4"
    )
    producer_reference.check(
        tail_slice, producer_reference.compute_norm(x[-128:] * (1 + has_residual), False, 1e-6)
    )
    assert_same_bits(
        full_result.dequantize(torch.bfloat16)[-128:], tail_slice.dequantize(torch.bfloat16)
    )
