"""Tests `quantize_model` on plain PyTorch models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitlane
from modules import Attention, GatedMlp, quantize_and_check_output
from support import assert_same_state, raises_error


@pytest.mark.parametrize(
    ("activate", "is_fused"),
    [
        (lambda gate, up: F.silu(gate) * up, True),
        (lambda gate, up: F.gelu(gate, approximate="tanh") * up, True),
        (lambda gate, up: F.silu(gate.clamp(max=50)) * up, False),
        (lambda gate, up: F.silu(gate) * up * 1.01, False),
        (lambda gate, up: gate * F.silu(up), False),
    ],
)
def test_mlp_is_fused_only_if_equivalent(device, activate, is_fused):
    quantize_and_check_output(model := nn.Sequential(GatedMlp(activate)), device)
    assert isinstance(model[0], bitlane.nn.FeedForward) == is_fused
    assert not any(isinstance(module, nn.Linear) for module in model.modules())


def test_torch_transformer_encoder(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    with pytest.warns(UserWarning, match="4 weights stay unquantized.*MultiheadAttention"):
        quantize_and_check_output(model := nn.TransformerEncoder(layer, 2), device)
    assert isinstance(model.layers[1].linear2, bitlane.nn.Linear)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hooked_or_unaligned_layers_are_skipped_with_warning():
    layers = [nn.Linear(32, 32), nn.Linear(32, 32), nn.utils.weight_norm(nn.Linear(32, 32))]
    layers[1].register_forward_hook(lambda _, __, out: -out)
    with pytest.warns(UserWarning, match=r"The first is 1.weight \(32, 32\), of a Linear"):
        quantize_and_check_output(model := nn.Sequential(*layers, nn.Linear(32, 10)), "cpu")
    assert [type(layer) is nn.Linear for layer in model] == [False, True, True, True]


def test_tied_and_skipped_layers_stay_unquantized():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)), GatedMlp(torch.mul))
    model[1].weight = model[0].weight
    bitlane.quantize_model(model, "fp8_block", skip=["3"])
    assert [n for n, m in model.named_modules() if isinstance(m, bitlane.nn.Linear)] == ["2"]


def test_state_dict_loads_into_identically_quantized_model():
    first, second = (
        bitlane.quantize_model(nn.Sequential(Attention(), GatedMlp(torch.mul)), "nvfp4")
        for _ in range(2)
    )
    second.load_state_dict(first.state_dict())
    assert "0.k_proj.weight_scale_2" in second.state_dict()
    assert torch.equal(second(x := torch.randn(1, 3, 32)), first(x))


def test_invalid_arguments_leave_model_unchanged():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight.data[3, 3] = torch.inf
    before = copy.deepcopy(model.state_dict())
    for message, options in {
        "1.weight must hold finite values, got inf": {},
        "skip must match a module's full name, got 'head'": {"skip": ["head"]},
        "model must hold a torch.nn.Linear or experts": {"skip": ["0", "1"]},
        "expert_group must be None": {"expert_group": object()},
    }.items():
        with raises_error(message):
            bitlane.quantize_model(model, "nvfp4", **options)
    assert_same_state(model.state_dict(), before)
