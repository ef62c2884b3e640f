"""A state dict holds the weight that kernels use, and scales never apply to the wrong codes."""

import copy
import math
import pickle

import pytest
import torch

import bitlane
from bitlane import QuantizedWeight, nn, variants
from bitlane.nn._fused_weight import FusedWeight
from bitlane.testing import reference
from modules import MODULES, each_format, each_module, make_module_inputs, make_quantized_module
from support import assert_same_state, raises_error


@each_module
@each_format
@pytest.mark.parametrize("compressed_tensors", [False, True])
def test_state_dict_reflects_overwritten_weight(device, name, format, compressed_tensors):
    module = make_quantized_module(name, format, device, compressed_tensors=compressed_tensors)
    for weight in map(module.get_weight, module.fused_weights):
        values = torch.randn(weight.shape, device=device)
        bitlane.quantize_weight(values, format, weight.gated, out=weight)
    loaded, inputs = make_quantized_module(name, format, device), make_module_inputs(name, device)
    loaded.load_state_dict(module.state_dict())
    # A global scale that the layout stores as a divisor is saved as a rounded reciprocal.
    assert reference.compute_relative_error(loaded(*inputs), module(*inputs).double()) <= (
        2**-9 if compressed_tensors and format == "nvfp4" else 0
    )


@pytest.mark.parametrize("divides", [False, True])
def test_weight_state_saves_global_scale_in_use(device, divides):
    source = bitlane.quantize_weight(torch.randn(2, 16, 32, device=device), "nvfp4")
    scale = torch.tensor(4.0, device=device)
    weight = QuantizedWeight(
        source.codes, source.scales, "nvfp4", global_scale=scale, divides=divides
    )
    scale *= 2
    restored = QuantizedWeight.from_state_dict(weight.state_dict(), "nvfp4")
    for other in (restored, pickle.loads(pickle.dumps(weight)), weight.to("cpu")):
        assert torch.equal(other.dequantize().cpu(), weight.dequantize().cpu())


@each_format
def test_feed_forward_sublayer_state_round_trips(device, format):
    block, other = (make_quantized_module("FeedForward", format, device) for _ in range(2))
    expected = block.state_dict() | other.up_proj.state_dict(prefix="up_proj.")
    block.up_proj.load_state_dict(other.up_proj.state_dict())
    assert_same_state(block.state_dict(), expected)


@pytest.mark.parametrize("groups", [(), (2,)])
@pytest.mark.parametrize("half_n", [96, 208, 1376])
def test_fp8_scale_shape_identifies_gated_layout(device, groups, half_n):
    gains = 1 + torch.arange(2 * half_n, device=device)[:, None] // 128
    values = torch.randn(*groups, 2 * half_n, 32, device=device) * gains
    ungated, gated = (bitlane.quantize_weight(values, "fp8_block", g) for g in (False, True))
    with raises_error("scales must have an axis for the halves of a gated weight"):
        QuantizedWeight.from_state_dict(ungated.state_dict(), "fp8_block", gated=True)
    with raises_error("scales must have an axis for the halves of a gated weight"):
        QuantizedWeight(ungated.codes, ungated.scales, "fp8_block", gated=True)
    with raises_error("An axis for gate and up needs gated=True"):
        QuantizedWeight.from_state_dict(gated.state_dict(), "fp8_block")
    for weight in (ungated, gated):
        for other in (
            QuantizedWeight.from_state_dict(weight.state_dict(), "fp8_block", weight.gated),
            QuantizedWeight(weight.codes, weight.scales, "fp8_block", weight.gated),
            copy.deepcopy(weight),
        ):
            assert reference.compute_relative_error(other.dequantize(), values.double()) < 0.03


@pytest.mark.parametrize(
    ("compressed_tensors", "key", "zero"),
    [(False, "weight_scale_2", 0), (True, "weight_global_scale", math.inf)],
)
def test_zero_global_scale_requires_zero_codes(device, compressed_tensors, key, zero):
    layer = make_quantized_module("Linear", "nvfp4", device, compressed_tensors=compressed_tensors)
    state = layer.state_dict()
    state[key] = torch.full_like(state[key], zero)
    with raises_error(f"{key} must be finite and positive for a weight with non-zero codes"):
        layer.load_state_dict(state)
    with raises_error(f"global_scale ({key}) must not turn non-zero codes into zeros"):
        QuantizedWeight.from_state_dict(state, "nvfp4")
    next(t for t in state.values() if t.dtype is torch.uint8).fill_(0x80)
    layer.load_state_dict(state)
    assert not QuantizedWeight.from_state_dict(state, "nvfp4").dequantize().any()
    assert torch.equal(layer(*make_module_inputs("Linear", device, 1))[0], layer.bias)


@each_module
@each_format
@pytest.mark.parametrize(
    "scale",
    [torch.tensor(value) for value in (math.inf, math.nan, -1.0, 0.0, [1.0, 2.0], 3)],
    ids=str,
)
def test_load_accepts_invalid_unused_activation_scales(name, format, scale):
    module, inputs = make_quantized_module(name, format, "cpu"), make_module_inputs(name, "cpu")
    state, expected = module.state_dict(), module(*inputs)
    state |= {key.replace("bias", "input_scale"): scale for key in state if key.endswith("bias")}
    module.load_state_dict(state)
    assert torch.equal(module(*inputs), expected)
    assert_same_state(module.state_dict(), state)


def make_calibrated_module(name, device):
    module = make_quantized_module(name, "nvfp4", device)
    state = module.state_dict()
    scales = {k.replace("bias", "input_scale"): torch.tensor(0.01) for k in state if "bias" in k}
    module.load_state_dict(state | scales)
    return module


@pytest.mark.parametrize("name", ["Linear", "FeedForward"])
def test_w4a4_is_used_only_with_native_gemm(device, name, monkeypatch):
    module, (x,) = make_calibrated_module(name, device), make_module_inputs(name, device, 64)
    module.has_native_kernels = False
    expected = module(x), module(x[:63])
    module.has_native_kernels = True
    monkeypatch.setattr(FusedWeight, "get_native_gemm_min_rows", lambda *_: 64)
    assert torch.equal(module(x[:63]), expected[1])
    assert 0.01 < reference.compute_relative_error(module(x), expected[0].double()) < 0.2
    module.quantizes_activations = False
    assert torch.equal(module(x), expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_native_kernel_set_keeps_16_bit_activations_for_portable_gemms(is_compiled):
    """No native NVFP4 GEMM supports K = 160 on any GPU."""
    with variants.kernels("native"):
        layer, (x,) = (
            make_calibrated_module("Linear", "cuda"),
            make_module_inputs("Linear", "cuda", 256),
        )
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
        assert torch.equal(run(x), bitlane.linear(x, layer.weight, layer.bias))


@pytest.mark.gpu
def test_native_gemm_query_depends_on_shape_and_kernel_set():
    def get_min_rows(k, kernel_set):
        weight = nn.Linear(k, 128, False, format="fp8_block").fused_weights[0]
        with variants.kernels(kernel_set):
            return weight.get_native_gemm_min_rows(torch.device("cuda", 0))

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has CUTLASS's FP8 GEMM in every build")
    assert get_min_rows(256, "native") == 32
    assert get_min_rows(160, "native") == get_min_rows(256, "auto") == math.inf


def test_empty_module_has_empty_state_dict():
    assert not MODULES["FeedForward"](format="nvfp4")[0].state_dict()
