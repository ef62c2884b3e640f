"""Small quantized and unquantized modules that several test modules share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitlane
from bitlane.testing import producer_reference

FORMATS = ["nvfp4", "fp8_block"]
each_format = pytest.mark.parametrize("format", FORMATS)


def make_float_state(**shapes):
    """Returns a random weight and bias for each layer in `shapes`, which maps names to (N, K)."""
    tensors = {}
    for name, (n, k) in shapes.items():
        prefix = name and f"{name}."
        tensors |= {prefix + "weight": torch.randn(n, k) / k**0.5, prefix + "bias": torch.randn(n)}
    return tensors


def make_expert_float_state():
    shapes = {"gate_proj": (144, 160), "up_proj": (144, 160), "down_proj": (160, 144)}
    return make_float_state(
        **{f"{e}.{name}": shape for e in range(3) for name, shape in shapes.items()}
    )


# Each factory returns an empty module and an unquantized state dict for it. The sizes leave partial
# FP8 blocks and partial 64x64 weight tiles.
MODULES = {
    "Linear": lambda **options: (
        bitlane.nn.Linear(160, 144, **options),
        make_float_state(**{"": (144, 160)}),
    ),
    "FeedForward": lambda **options: (
        bitlane.nn.FeedForward(160, 144, bias=True, **options),
        make_float_state(gate_proj=(144, 160), up_proj=(144, 160), down_proj=(160, 144)),
    ),
    "Experts": lambda **options: (
        bitlane.nn.Experts(3, 160, 144, bias=True, **options),
        make_expert_float_state(),
    ),
}
each_module = pytest.mark.parametrize("name", MODULES)


def make_quantized_module(name, format, device, **options):
    module, tensors = MODULES[name](format=format, device=device, dtype=torch.bfloat16)
    return module.quantize(tensors, **options)


def make_module_inputs(name, device, row_count=7):
    x = torch.randn(row_count, 160, device=device).bfloat16()
    if name != "Experts":
        return (x,)
    weights, ids = bitlane.route(torch.randn(row_count, 3, device=device), 2)
    return x, ids, weights


class GatedMlp(nn.Module):
    def __init__(self, activate):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 64), nn.Linear(32, 64)
        self.down_proj, self.activate = nn.Linear(64, 32), activate

    def forward(self, x):
        return self.down_proj(self.activate(self.gate_proj(x), self.up_proj(x)))


class Attention(nn.Module):
    is_causal = True

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        k, v = self.k_proj(x), self.v_proj(x)
        return F.scaled_dot_product_attention(self.q_proj(x), k, v, is_causal=True)


def quantize_and_check_output(model, device):
    """Quantizes `model` to NVFP4 in place, and compares its output with the unquantized output.

    The weights are first set to values that NVFP4 represents exactly, so only activations round.
    """
    fp4_values = torch.tensor(producer_reference.FP4_CODE_VALUES["nvfp4"])
    for layer in model.modules():
        if type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter):
            values = torch.cat([fp4_values, -fp4_values])[torch.randint(16, layer.weight.shape)]
            values[:, ::16] = 6
            layer.weight.data = values / 16
    x = torch.randn(2, 5, 32).bfloat16().float()
    with torch.no_grad():
        expected = model.eval()(x)
        assert bitlane.quantize_model(model, "nvfp4", device=device) is model
        bound = 2**-5 * float(expected.square().mean().sqrt())
        torch.testing.assert_close(model(x.to(device)).cpu(), expected, rtol=2**-6, atol=bound)
