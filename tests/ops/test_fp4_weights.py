import io
import pickle

import pytest
import torch

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight, _weight_storage
from bitlane.testing import producer_reference
from support import assert_same_bits

FORMATS = ["nvfp4", "e0m3"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rotate", [False, True])
def test_global_scale_per_matrix(device, format, dtype, rotate):
    magnitudes = torch.arange(1, 7, device=device).view(3, 2, 1, 1) ** 3 / 50
    w = (torch.randn(3, 2, 72, 144, device=device) * magnitudes).to(dtype)
    weight = bitlane.quantize_weight(w.flatten(1, 2), format, gated=True, rotate=rotate)
    rotated = producer_reference.rotate(w.double()) if rotate else w.double()
    max_value = 448 * producer_reference.FP4_CODE_VALUES[format][-1]
    torch.testing.assert_close(
        weight.global_scale, (rotated.abs().amax((2, 3)) / max_value).float()
    )

    parts = (weight.codes, weight.scales, weight.dequantize())
    matrices = zip(
        *(t.view(6, 72, -1) for t in (w, *parts)), weight.global_scale.flatten(), strict=True
    )
    for original, codes, scales, values, scale in matrices:
        matrix = QuantizedTensor(codes, scales, format, scale, rotated=rotate)
        producer_reference.check(matrix, original.double())
        torch.testing.assert_close(values, producer_reference.decode(matrix).float())


def test_calibrated_global_scale_with_out(device):
    w = torch.randn(2, 24, 80, device=device)
    out = bitlane.quantize_weight(torch.zeros_like(w), "nvfp4")
    assert bitlane.quantize_weight(w, "nvfp4", global_scale=0.25, out=out) is out
    assert out.global_scale.tolist() == [0.25, 0.25]
    scales = out.scales.view(torch.uint8)
    assert_same_bits((out.codes, scales), producer_reference.encode_fp4(w * 4, "nvfp4"))


@pytest.mark.parametrize(("shape", "gated"), [((8, 16), False), ((3, 144, 208), True)])
def test_repack_round_trip(device, shape, gated):
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(128, (*rows, k // 16), dtype=torch.uint8, device=device)
    parts = (codes, scales, None, _weight_storage.FORMATS["nvfp4"], gated, *shape[-2:])
    repacked = _weight_storage.convert_weight_layout(
        parts, _weight_storage.allocate_repacked(codes, shape, gated), None
    )
    restored = _weight_storage.convert_weight_layout(
        repacked, torch.empty_like(codes), torch.empty_like(scales)
    )
    assert_same_bits(restored[:2], (codes, scales))


def test_storage_is_4_5_bits_per_weight(device):
    weight = bitlane.quantize_weight(torch.randn(128, 320, device=device), "nvfp4")
    assert weight.order == ("cells" if device == "cuda" else "public")
    assert weight.nbytes == 128 * 320 * 4.5 / 8 + 4


@pytest.mark.parametrize("format", FORMATS)
def test_serialization_and_device_round_trip(device, format):
    w = torch.randn(2, 48, 144)
    cpu_weight = bitlane.quantize_weight(w, format, gated=True, rotate=True)
    weight = cpu_weight.to(device)
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for copy in (torch.load(file, "cpu"), pickle.loads(pickle.dumps(weight)), weight.to("cpu")):
        assert (copy.format, copy.gated, copy.rotated) == (format, True, True)
        assert_same_bits(copy, cpu_weight)


@pytest.mark.parametrize(
    ("codes_name", "scale_name", "scale"),
    [("weight", "weight_scale_2", 0.25), ("weight_packed", "weight_global_scale", [4.0])],
    ids=["ModelOpt", "compressed-tensors"],
)
def test_direct_and_reciprocal_checkpoint_scales(device, codes_name, scale_name, scale):
    with torch.device(device):
        tensors = {
            codes_name: torch.full((8, 64), 0x22, dtype=torch.uint8),
            "weight_scale": torch.ones(8, 8).to(torch.float8_e4m3fn),
            scale_name: torch.tensor(scale),
        }
        x = torch.ones(1, 128, dtype=torch.bfloat16)
    weight = QuantizedWeight.from_state_dict(tensors, "nvfp4")
    assert (bitlane.linear(x, weight) == 32).all()
    assert list(weight.state_dict()) == list(tensors)
    assert_same_bits(list(weight.state_dict().values()), list(tensors.values()))
