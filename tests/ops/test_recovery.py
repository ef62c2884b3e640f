"""With a strided or wrong-device tensor, or out of memory, an operator is correct or raises.

In both cases the next valid call succeeds.
"""

import pytest
import torch

from calls import CALLS, record_operator_calls
from support import assert_same_bits, raises_error

parametrize_call = pytest.mark.parametrize("name", CALLS)


def get_tensor_arguments(arguments):
    return [argument for argument in arguments if isinstance(argument, torch.Tensor)]


def clone_arguments(arguments):
    return [
        argument.clone() if isinstance(argument, torch.Tensor) else argument
        for argument in arguments
    ]


def transform_each_tensor(arguments, transform):
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            transformed = clone_arguments(arguments)
            transformed[index] = transform(argument)
            yield transformed


def run_on_clones(operator, arguments):
    arguments = clone_arguments(arguments)
    operator(*arguments)
    return get_tensor_arguments(arguments)


def assert_correct_or_rejected(operator, arguments, expected, message):
    original_arguments = clone_arguments(arguments)
    try:
        operator(*arguments)
    except RuntimeError as error:
        assert message in str(error)  # noqa: PT017  (both outcomes are valid)
        assert_same_bits(get_tensor_arguments(arguments), get_tensor_arguments(original_arguments))
        return
    # Other strides may select another variant, whose summation order can change a 16-bit result.
    for actual, expected_tensor in zip(get_tensor_arguments(arguments), expected, strict=True):
        rtol, atol = (2**-7, 2**-5) if actual.itemsize == 2 else (0, 0)
        pair = actual.cpu().double(), expected_tensor.cpu().double()
        torch.testing.assert_close(*pair, rtol=rtol, atol=atol, equal_nan=True)


VIEWS = {
    "wider rows": lambda t: t.new_zeros(*t.shape[:-1], t.shape[-1] + 64)[..., :-64],
    "every other column": lambda t: t.new_zeros(*t.shape, 2)[..., 0],
    "transposed": lambda t: t.new_zeros(t.shape[::-1]).permute(*reversed(range(t.dim()))),
    "shifted": lambda t: t.new_zeros(t.numel() + 1)[1:].view(t.shape),
}


@parametrize_call
@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_strided_tensor_is_supported_or_rejected(kernel_set_device, name, make_view):
    for operator, arguments in record_operator_calls(name, 100, kernel_set_device):
        expected = run_on_clones(operator, arguments)
        for transformed in transform_each_tensor(arguments, lambda t: make_view(t).copy_(t)):
            assert_correct_or_rejected(operator, transformed, expected, " must ")
        assert_same_bits(run_on_clones(operator, arguments), expected)


@pytest.mark.gpu
@parametrize_call
def test_device_mismatch_is_rejected_unless_tensor_is_unused(name):
    for operator, arguments in record_operator_calls(name, 8, "cuda"):
        expected = run_on_clones(operator, arguments)
        for transformed in transform_each_tensor(arguments, torch.Tensor.cpu):
            assert_correct_or_rejected(operator, transformed, expected, "must be on the device of")
        assert_same_bits(run_on_clones(operator, arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "moe",
        "4-bit moe",
        "linear",
        "rotated linear",
        "NVFP4 linear",
        "dense_gemm",
        "causal conv3d",
    ],
)
def test_workspace_oom_leaves_outputs_unchanged(name):
    operator, arguments = record_operator_calls(name, 4096, "cuda")[-1]
    expected = run_on_clones(operator, arguments)
    outputs = [
        tensor
        for tensor, schema_argument in zip(arguments, operator._schema.arguments, strict=True)
        if schema_argument.is_write and tensor is not None
    ]
    for tensor in outputs:
        tensor.zero_()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        # A new memory pool has no cached blocks that could satisfy the allocation.
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()), raises_error("CUDA out of memory."):
            operator(*arguments)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not any(tensor.any() for tensor in outputs)
    assert_same_bits(run_on_clones(operator, arguments), expected)
