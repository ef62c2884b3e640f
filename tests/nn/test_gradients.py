"""No operator is differentiable: each raises in backward, and autograd tracks its writes."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import bitlane
from bitlane import QuantizedTensor, QuantizedWeight, flashrt
from calls import CALLS, make_inputs, record_operator_calls
from modules import each_format, each_module, make_module_inputs, make_quantized_module
from support import assert_same_bits, get_tensors

each_call = pytest.mark.parametrize("name", CALLS)


def expect_rejected_gradient():
    return pytest.raises(RuntimeError, match=r"bitlane's operator \w+ is not differentiable")


def sum_values(result):
    if isinstance(result, tuple) and getattr(result[0], "dtype", None) is torch.uint8:
        result = QuantizedTensor(*result[:2], "nvfp4")
    if isinstance(result, tuple):
        return sum_values(result[0])
    if isinstance(result, QuantizedTensor | QuantizedWeight):
        result = result.dequantize()
    return result.float().sum()


@each_call
def test_backward_raises_for_each_grad_input(device, name):
    inputs, used_keys = make_inputs(20, device), set()

    class RecordingInputs(dict):
        def __getitem__(self, key):
            used_keys.add(key)
            return super().__getitem__(key)

    expected = CALLS[name](RecordingInputs(inputs))
    # Some calls read only the bytes of `codes`, and `masked_gemm` only the dtype of `x`.
    keys = [key for key in sorted(used_keys - {"codes"}) if inputs[key].is_floating_point()]
    assert keys
    for key in keys[: -1 if name == "masked_gemm" else None]:
        leaf = inputs[key].clone().requires_grad_()
        result = CALLS[name](inputs | {key: leaf})
        with torch.no_grad():
            assert_same_bits(result, expected)
        with expect_rejected_gradient():
            (sum_values(result) + leaf.float().sum()).backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_operators_raise_in_backward(device, backend):
    names = ["moe", "route", "dense_gemm", "rms_norm", "NVFP4 linear", "conv2d", "quantize_weight"]
    inputs = make_inputs(20, device)
    for name in names[: 3 if backend == "inductor" else None]:
        torch.compiler.reset()
        leaves = {key: inputs[key].clone().requires_grad_() for key in ("x", "w")}
        result = torch.compile(CALLS[name], fullgraph=True, backend=backend)(inputs | leaves)
        with torch.no_grad():
            assert_same_bits(result, CALLS[name](inputs))
        with expect_rejected_gradient():
            (sum_values(result) + leaves["x"].sum()).backward()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("interface", ["flashrt", "native"])
def test_gradient_is_tracked_through_uint8_codes_without_global_scale(
    device, interface, is_compiled
):
    weight = bitlane.quantize_weight(torch.randn(64, 64, device=device), "nvfp4")

    def run_block(x, gain):
        if interface == "native":
            normed = bitlane.rms_norm(x, gain, to="nvfp4", global_scale=1)
        else:
            packed, sfa = flashrt.rms_norm_mul_nvfp4_bf16(x, gain)
            normed = QuantizedTensor(packed[:], sfa, "nvfp4")
        return x + bitlane.linear(normed, weight) * gain

    torch.compiler.reset()
    run = (
        torch.compile(run_block, fullgraph=True, backend="aot_eager") if is_compiled else run_block
    )
    x, gain = torch.randn(4, 64, device=device).bfloat16(), torch.ones(64, device=device).bfloat16()
    with expect_rejected_gradient():
        run(x, gain.requires_grad_()).sum().backward()
    gc.collect()
    assert not bitlane._autograd.tagged_storages


@each_module
@each_format
@pytest.mark.parametrize("is_compiled", [False, True])
def test_modules_raise_in_backward(device, name, format, is_compiled):
    module, (x, *routing) = (
        make_quantized_module(name, format, device),
        make_module_inputs(name, device),
    )
    torch.compiler.reset()
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module
    loss = x.requires_grad_().sum() + run(x, *routing).sum()
    with expect_rejected_gradient():
        torch.autograd.grad(loss, x)


def test_layers_after_quantized_layer_are_trainable(device):
    layer, (x,) = (
        make_quantized_module("Linear", "nvfp4", device),
        make_module_inputs("Linear", device),
    )
    gain = torch.ones(144, device=device, requires_grad=True)
    (layer(x) * gain).sum().backward()
    torch.testing.assert_close(gain.grad, layer(x).float().sum(0))


def test_forward_mode_raises(device):
    x = torch.randn(4, 64, device=device).bfloat16()
    with forward_ad.dual_level(), expect_rejected_gradient():
        bitlane.rms_norm(forward_ad.make_dual(x, torch.ones_like(x)))


def test_quantized_weight_does_not_keep_its_parameter_alive(device):
    parameter = torch.nn.Parameter(torch.randn(32, 32, device=device))
    weight, parameter_ref = bitlane.quantize_weight(parameter, "nvfp4"), weakref.ref(parameter)
    del parameter
    gc.collect()
    assert parameter_ref() is None
    assert not any(tensor.requires_grad for tensor in weight.state_dict().values())


@each_call
@pytest.mark.parametrize("is_dispatched", [False, True])
def test_only_mutated_tensors_increment_version_counter(device, name, is_dispatched):
    for operator, arguments in record_operator_calls(name, 20, device):
        arguments = [item.clone() if torch.is_tensor(item) else item for item in arguments]
        call = operator if is_dispatched else getattr(bitlane._ops, operator._opname)
        call(*arguments)
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=True):
            if torch.is_tensor(argument):
                assert (argument._version > 0) == parameter.is_write, parameter.name


def test_overwriting_a_saved_tensor_raises_in_backward(device):
    x, residual = (torch.randn(4, 64, device=device).bfloat16() for _ in range(2))
    loss = (torch.ones(64, device=device, requires_grad=True) * residual).sum()
    with torch.no_grad():
        bitlane.rms_norm(x, residual=residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_leaf_that_requires_grad_is_not_overwritten(device):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
    residual = torch.zeros_like(x, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        bitlane.rms_norm(x, residual=residual)
    assert not residual.any()


@each_call
def test_inference_mode_is_bitwise_equal(device, name):
    inputs = make_inputs(20, device)
    with torch.inference_mode():
        result = CALLS[name](inputs)
    assert not any(tensor.requires_grad for tensor in get_tensors(result))
    assert_same_bits(result, CALLS[name](inputs))
