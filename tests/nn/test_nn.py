import copy
import io

import pytest
import torch
import torch.nn.functional as F

import bitlane
from bitlane import nn
from bitlane.nn import feed_forward
from bitlane.testing import moe_reference, producer_reference, reference
from modules import (
    FORMATS,
    MODULES,
    each_format,
    each_module,
    make_module_inputs,
    make_quantized_module,
)
from support import assert_same_state, capture_cuda_graph, raises_error


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear(device, format, dtype):
    layer = make_quantized_module("Linear", format, device)
    x = torch.randn(2, 160, 5, device=device).bfloat16().to(dtype).mT
    rows = x.reshape(10, 160).double()
    if format == "fp8_block":
        rows = reference.decode_fp8_block(*reference.encode_fp8_block(rows))
    weight = producer_reference.make_weight_decoder(layer.weight)(0)
    expected = F.linear(rows, weight, layer.bias.double())
    bound = 2**-8 * expected.abs() + 2**-10 * rows.abs() @ weight.abs().T
    result = layer(x)
    assert (result.dtype, result.shape, layer.weight.dtype) == (dtype, (2, 5, 144), torch.bfloat16)
    reference.require_within(result.view(10, 144), expected, bound, "the result")


@each_format
@pytest.mark.parametrize(
    ("activation", "gated"), [("silu", True), ("gelu", True), ("relu2", False)]
)
def test_feed_forward(kernel_set_device, format, activation, gated, monkeypatch):
    _, tensors = MODULES["FeedForward"](format=format)
    options = {"activation": activation, "gated": gated, "bias": True, "device": kernel_set_device}
    block = nn.FeedForward(160, 144, format=format, **options).quantize(tensors)
    one_expert = nn.Experts(1, 160, 144, format=format, dtype=torch.bfloat16, **options)
    one_expert.load_state_dict({f"0.{key}": t for key, t in block.state_dict().items()})
    (x,), ids = (
        make_module_inputs("", kernel_set_device, 40),
        torch.zeros(40, 1, device=kernel_set_device).int(),
    )
    # No native GEMM supports these sizes, so the second iteration forces its path on any device.
    for is_native in (False, True):
        monkeypatch.setattr(
            feed_forward, "runs_native_gemm", lambda *_, is_native=is_native: is_native
        )
        rounds_gate_up_output = is_native and format == "fp8_block"
        expected = compute_moe_reference(
            one_expert, x, ids, ids + 1.0, rounds_gate_up_output=rounds_gate_up_output
        )
        reference.require_within(block(x), expected.values, expected.bound, "the block's result")


@each_format
@pytest.mark.parametrize("layers", [["gate_proj", "up_proj"], ["down_proj"]])
def test_awq_scales_multiply_the_input(kernel_set_device, format, layers):
    """A `pre_quant_scale` of 0 gives exactly the result of zeroing that input channel."""
    block, (x,) = (
        make_quantized_module("FeedForward", format, kernel_set_device),
        make_module_inputs("", kernel_set_device),
    )
    state, is_down = block.state_dict(), layers == ["down_proj"]
    scale = (torch.arange(144 if is_down else 160) % 3 > 0).bfloat16()
    if is_down:
        state["up_proj.bias"] *= scale
        codes = state["up_proj.weight"]
        masked = (codes.view(torch.uint8) * scale.byte()[:, None]).view(codes.dtype)
        block.load_state_dict(state | {"up_proj.weight": masked})
    expected = block(x if is_down else x * scale.to(x.device))
    block.load_state_dict(state | {f"{name}.pre_quant_scale": scale for name in layers})
    assert torch.equal(block(x), expected)


def compute_moe_reference(experts, x, ids, weights, **options):
    gate_up, down = map(experts.get_weight, experts.fused_weights)
    options |= {"gate_up_bias": experts.gate_up_bias, "down_bias": experts.down_bias}
    options |= {"activation": experts.activation, "first_expert": experts.first_expert}
    return moe_reference.compute_moe(x, gate_up, down, ids, weights, **options)


@each_format
@pytest.mark.parametrize("local_experts", [None, range(1, 3)])
def test_experts(device, format, local_experts):
    experts, tensors = MODULES["Experts"](format=format, device=device, share=local_experts)
    inputs = make_module_inputs("Experts", device, 40)
    experts.quantize(tensors).bfloat16()
    moe_reference.check(experts(*inputs), compute_moe_reference(experts, *inputs))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("to", [None, *FORMATS])
def test_norms_load_torch_state_and_feed_linear(device, name, to):
    torch_norm = getattr(torch.nn, name)(160, 1e-5, device=device, dtype=torch.float64)
    for parameter in torch_norm.parameters():
        parameter.data.copy_(torch.randn(160).bfloat16())
    norm = getattr(nn, name)(160, 1e-5, to=to, device=device)
    norm.load_state_dict(torch_norm.state_dict())
    (x,) = make_module_inputs(name, device)
    producer_reference.check(normed := norm(x), torch_norm(x.double()).detach())
    layer = make_quantized_module("Linear", to or "nvfp4", device)
    assert torch.equal(layer(normed), bitlane.linear(normed, layer.weight, layer.bias))


@each_module
@pytest.mark.parametrize(
    ("format", "compressed_tensors", "names"),
    [
        ("nvfp4", False, "weight weight_scale weight_scale_2"),
        ("nvfp4", True, "weight_packed weight_scale weight_global_scale"),
        ("fp8_block", False, "weight weight_scale_inv"),
        ("fp8_block", True, "weight weight_scale"),
    ],
)
def test_state_dict_round_trips_in_checkpoint_layout(
    device, name, format, compressed_tensors, names
):
    first = make_quantized_module(name, format, device, compressed_tensors=compressed_tensors)
    state, inputs = first.state_dict(), make_module_inputs(name, device)
    assert {key.split(".")[-1] for key in state} == {"bias", *names.split()}
    second, _ = MODULES[name](format=format, device="meta", dtype=torch.bfloat16)
    second.to_empty(device=device).load_state_dict(state)
    torch.save(first, file := io.BytesIO())
    file.seek(0)
    third = torch.load(file, "cpu", weights_only=False).to(device)
    for other in (second, third, copy.deepcopy(first).cpu().float().bfloat16().to(device)):
        assert_same_state(other.state_dict(), state)
        assert torch.equal(other(*inputs), first(*inputs))


@each_module
@each_format
def test_compiled_module_supports_dynamic_row_count(device, name, format):
    module = make_quantized_module(name, format, device)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for row_count in (5, 9, 40):
        inputs = make_module_inputs(name, device, row_count)
        with torch.compiler.set_stance("fail_on_recompile" if row_count == 40 else "default"):
            assert torch.equal(compiled(*inputs), module(*inputs))


@pytest.mark.gpu
@each_module
@each_format
def test_cuda_graph_uses_reloaded_weights(name, format):
    module, other = (make_quantized_module(name, format, "cuda") for _ in range(2))
    inputs = make_module_inputs(name, "cuda")
    graph, result = capture_cuda_graph(lambda: module(*inputs))
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(*inputs))


def test_weights_are_marked_as_static_addresses():
    torch._dynamo.mark_static_address(marked := torch.zeros(1), guard=False)
    assert vars(marked)
    assert vars(make_quantized_module("Linear", "nvfp4", "cpu").weight.parts[0]) == vars(marked)


@each_module
def test_rejected_state_dict_leaves_module_unchanged(device, name):
    module = make_quantized_module(name, "nvfp4", device)
    before, state = module.state_dict(), make_quantized_module(name, "nvfp4", device).state_dict()
    key = max(key for key in state if key.endswith("weight_scale_2"))
    with raises_error(f"{key} must be finite and not negative, got inf"):
        module.load_state_dict(state | {key: torch.tensor(torch.inf)})
    with raises_error("Missing key(s)"):
        module.load_state_dict({})
    assert_same_state(module.state_dict(), before)


def test_invalid_arguments_are_rejected():
    empty, x = nn.Linear(16, 32, format="nvfp4"), torch.zeros(1, 16)
    for message, call in {
        "this module has no weights yet": lambda: empty(x),
        "x must be float16, bfloat16 or float32": lambda: empty(x.double()),
        "weight must have the shape (32, 16), got (1, 16)": lambda: empty.quantize({"weight": x}),
        "bias is missing": lambda: empty.quantize({"weight": x.repeat(32, 1)}),
        "in_features must be a positive multiple of 16": lambda: nn.Linear(8, 16, format="nvfp4"),
        "must be one of ['fp8_block', 'nvfp4']": lambda: nn.Linear(16, 16, format="e0m3"),
        "share must be": lambda: nn.Experts(2, 16, 16, format="nvfp4", share=range(3)),
        "x must have a last dimension of 32": lambda: nn.RMSNorm(32)(x.half()),
    }.items():
        with raises_error(message):
            call()
