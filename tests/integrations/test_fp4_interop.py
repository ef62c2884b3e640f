"""Compares bitlane's NVFP4 codes and scales with those of third-party quantizers."""

import pytest
import torch

import bitlane
from bitlane.testing import producer_reference
from support import FP8


def quantize_with_torchao(x, global_scale):
    module = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    scales, codes = module.nvfp4_quantize(x, 16, global_scale)
    return codes, scales


def quantize_with_compressed_tensors(x, global_scale):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme("NVFP4", ["Linear"]).weights
    divisor = 1 / global_scale
    scales, zeros = calculate_qparams(
        *x.float().unflatten(1, (-1, 16)).aminmax(dim=2), scheme, divisor
    )
    values = quantize(x.float(), scales.float(), zeros, scheme, global_scale=divisor)
    return pack_fp4_to_uint8(values), scales.to(FP8)


def unpack_codes(codes):
    """Unpacks `codes` into blocks of 16 nibbles, and maps -0 to +0."""
    codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes.where(codes != 8, 0).unflatten(1, (-1, 16))


def is_tie(values, representable_values):
    return (
        (
            values.abs()[..., None] / ((representable_values[1:] + representable_values[:-1]) / 2)
            - 1
        ).abs()
        < 1e-6
    ).any(-1)


@pytest.mark.parametrize(
    "reference_quantizer", [quantize_with_torchao, quantize_with_compressed_tensors]
)
@pytest.mark.parametrize("global_scale", [1, 0.0137, "dynamic"])
def test_bytes_match_for_normal_scales(device, reference_quantizer, global_scale):
    x = (torch.randn(128, 1024) * torch.logspace(-2, 0.5, 128)[:, None]).bfloat16()
    actual = bitlane.quantize(x.to(device), "nvfp4", global_scale=global_scale, layout="linear").to(
        "cpu"
    )
    scale_factor = torch.ones(()) if actual.global_scale is None else actual.global_scale[0]
    codes, scales = reference_quantizer(x, scale_factor)

    blocks = x.double().unflatten(1, (-1, 16)) / scale_factor
    unrounded_scales = blocks.abs().amax(2) / 6
    mask = (unrounded_scales >= 2.0**-6) & ~is_tie(
        unrounded_scales, torch.arange(127).byte().view(FP8).double()
    )
    assert torch.equal(actual.scales[mask], scales.view(torch.uint8)[mask])
    ties = is_tie(
        blocks / scales.double()[..., None],
        torch.tensor(producer_reference.FP4_CODE_VALUES["nvfp4"]),
    )
    mask = mask[..., None] & ~ties
    assert mask.float().mean() > 0.6
    assert torch.equal(unpack_codes(actual.codes)[mask], unpack_codes(codes)[mask])
