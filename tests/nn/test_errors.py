"""Tests exception types, and tensors with freed, misaligned or memory-mapped storage."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import bitlane
from bitlane import ArgumentError, QuantizedTensor, QuantizedWeight, flashrt, nn, variants
from calls import CALLS, make_inputs, record_operator_calls
from modules import each_format, each_module, make_module_inputs, make_quantized_module
from support import assert_same_bits, assert_same_state, raises_error


def make_misaligned_copy(tensor):
    """Returns a copy of `tensor` that starts 8 bytes past a 16-byte boundary."""
    offset = 8 // tensor.itemsize
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


def test_exception_hierarchy():
    assert issubclass(ArgumentError, ValueError)
    assert issubclass(ArgumentError, RuntimeError)
    assert issubclass(bitlane.UnsupportedProblemError, RuntimeError)
    assert not issubclass(bitlane.UnsupportedProblemError, ValueError)


@pytest.mark.parametrize("path", ["eager", "profiled", "compiled"])
def test_argument_error_propagates_on_each_call_path(device, path):
    x = torch.zeros(4, 32, dtype=torch.bfloat16, device=device)
    weight = bitlane.quantize_weight(torch.zeros(16, 64, device=device), "nvfp4")
    for call in (lambda: bitlane.rms_norm(x, x), lambda: bitlane.linear(x, weight)):
        torch.compiler.reset()
        run = torch.compile(call, fullgraph=True) if path == "compiled" else call
        with torch.autograd.profiler.profile(path == "profiled"), pytest.raises(ArgumentError):
            run()


def test_queries_and_adapters_raise_argument_error():
    with pytest.raises(ArgumentError, match="must be from 0 to"), variants.forced("moe", 2**40):
        pass
    with pytest.raises(ArgumentError, match="gamma must have shape"):
        flashrt.layer_norm_fp8_fp16(*torch.zeros(3, 2, 16).half())


@pytest.mark.gpu
def test_forced_variant_raises_unsupported_problem_error():
    x = torch.zeros(1, 32768, dtype=torch.bfloat16, device="cuda")
    with variants.forced("producers", 0), pytest.raises(bitlane.UnsupportedProblemError):
        bitlane.rms_norm(x)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("offset", [0, 64])
def test_freed_storage_is_rejected(device, name, offset):
    for operator, arguments in record_operator_calls(name, 20, device):
        for index, argument in enumerate(arguments):
            if torch.is_tensor(argument):
                freed = argument.new_empty(offset + argument.numel())[offset:].view(argument.shape)
                freed.untyped_storage().resize_(0)
                parameter = operator._schema.arguments[index].name
                with pytest.raises(ArgumentError, match=f"^{parameter} must have storage"):
                    getattr(bitlane._ops, operator._opname)(
                        *arguments[:index], freed, *arguments[index + 1 :]
                    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_modules_reject_freed_storage(device, dtype):
    x, model = torch.zeros(2, 160, dtype=dtype, device=device), torch.nn.Linear(32, 32)
    for tensor in (x, model.weight):
        tensor.untyped_storage().resize_(0)
    with raises_error("x must have storage"):
        make_quantized_module("Linear", "nvfp4", device)(x)
    with raises_error("0.weight must have storage"):
        bitlane.quantize_model(torch.nn.Sequential(model), "nvfp4")


@each_module
@each_format
def test_modules_accept_misaligned_tensors(device, name, format):
    module, inputs = make_quantized_module(name, format, device), make_module_inputs(name, device)
    other = make_quantized_module(name, format, device)
    other.load_state_dict({key: make_misaligned_copy(t) for key, t in module.state_dict().items()})
    assert torch.equal(other(*map(make_misaligned_copy, inputs)), module(*inputs))


@pytest.mark.parametrize("is_assigned_later", [False, True])
def test_norms_accept_misaligned_parameters(device, is_assigned_later):
    x, weight, bias, shift = torch.randn(4, 64, device=device).bfloat16()
    norm = nn.LayerNorm(64, device=device, dtype=torch.bfloat16)
    norm.load_state_dict(
        {"weight": make_misaligned_copy(weight), "bias": make_misaligned_copy(bias)}, assign=True
    )
    if is_assigned_later:
        norm.weight.data = make_misaligned_copy(weight)
    expected = bitlane.layer_norm(x, weight, bias, shift=shift)
    assert torch.equal(norm(make_misaligned_copy(x), shift=make_misaligned_copy(shift)), expected)


@each_format
def test_quantize_model_accepts_misaligned_weights(device, format):
    first, second = (torch.nn.Sequential(torch.nn.Linear(128, 128)).to(device) for _ in range(2))
    second.load_state_dict(
        {key: make_misaligned_copy(t) for key, t in first.state_dict().items()}, assign=True
    )
    states = (bitlane.quantize_model(model, format).state_dict() for model in (first, second))
    assert_same_state(*states)


@each_format
def test_weight_from_mapped_file(format, tmp_path):
    weight, x = bitlane.quantize_weight(torch.randn(32, 64), format), torch.randn(2, 64).bfloat16()
    for padding in range(2):  # The header padding shifts the tensor data by 8 bytes.
        file = tmp_path / f"{padding}.safetensors"
        save_file(weight.state_dict(), file, {"padding": "." * 8 * padding})
        loaded = QuantizedWeight.from_state_dict(load_file(file), format)
        assert torch.equal(bitlane.linear(x, loaded), bitlane.linear(x, weight))


def test_swizzled_scales_may_have_any_contiguous_shape(device):
    source = bitlane.quantize(torch.randn(128, 128, device=device), "nvfp4")
    weight = bitlane.quantize_weight(torch.randn(32, 128, device=device), "nvfp4")

    def make_quantized_tensor(scales):
        return QuantizedTensor(source.codes, scales, "nvfp4", source.global_scale, "swizzled")

    for shape in ((128, 8), (1, 2, 32, 4, 4)):
        x = make_quantized_tensor(source.scales.view(shape))
        assert_same_bits(x.dequantize(), source.dequantize())
        assert_same_bits(bitlane.linear(x, weight), bitlane.linear(source, weight))
    with raises_error("must be contiguous"):
        make_quantized_tensor(source.scales.view(8, 128).T).dequantize()


@pytest.mark.parametrize("name", ["rms_norm", "linear", "moe"])
def test_profiler_shows_operators(device, name):
    inputs = make_inputs(4, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CALLS[name](inputs)
    assert f"bitlane::{name.removeprefix('rms_')}" in {event.name for event in profile.events()}
