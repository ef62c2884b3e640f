"""Tests the FlashRT adapters' outputs, names and errors. `bitlane verify` checks their values."""

import pytest
import torch

from bitlane import flashrt
from bitlane.testing.case import copy_inputs
from bitlane.testing.families import _flashrt_cases
from bitlane.testing.families._flashrt_cases import FlashRtCase
from support import assert_same_bits, capture_cuda_graph

each_case = pytest.mark.parametrize(
    "case", _flashrt_cases.make_small_cases(), ids=lambda case: case.name
)


def test_exports_42_functions():
    assert len(flashrt.__all__) == 42


def test_sfa_size_bytes():
    sizes = [flashrt.sfa_size_bytes(*size) for size in [(0, 64), (1, 16), (128, 64), (129, 80)]]
    assert sizes == [0, 512, 512, 2048]
    with pytest.raises(RuntimeError, match="16 must divide dim, got 4 and 24"):
        flashrt.sfa_size_bytes(4, 24)


@each_case
def test_each_output_argument_is_written_and_returned(device, case):
    inputs = case.make_inputs(device)
    expected = case.run(copy_inputs(inputs))
    for name, tensor in expected.items():
        out = torch.full_like(tensor, 127)
        result = case.run(copy_inputs(inputs), {name: out})
        assert result[name] is out
        assert_same_bits(list(result.values()), list(expected.values()))


@each_case
def test_errors_use_flashrt_names_and_write_nothing(device, case):
    inputs = case.make_inputs(device)
    outputs = case.run(copy_inputs(inputs))
    arguments = {**case.get_named_inputs(inputs), **outputs}
    before = copy_inputs(arguments.values())
    for name, tensor in arguments.items():
        with pytest.raises(RuntimeError, match=f"^{name} must have dtype"):
            getattr(flashrt, case.function)(**{**arguments, name: tensor.double()})
    assert_same_bits(list(arguments.values()), before)


@each_case
def test_empty_input(device, case):
    shape = (0, 48, 3, 2, 6) if "dhw" in case.function else (0, 208)
    empty = FlashRtCase(case.function, "", shape)
    assert all(not tensor.numel() for tensor in empty.run(empty.make_inputs(device)).values())


def test_all_functions_compile_into_one_graph(device):
    cases = _flashrt_cases.make_small_cases()
    functions = [getattr(flashrt, case.function) for case in cases]
    inputs = [case.make_inputs(device) for case in cases]

    def call_all(arguments):
        return [function(**kwargs) for function, kwargs in zip(functions, arguments, strict=True)]

    eager, compiled = (
        [
            {**case.get_named_inputs(copy_inputs(case_inputs)), **case.options}
            for case, case_inputs in zip(cases, inputs, strict=True)
        ]
        for _ in range(2)
    )
    assert_same_bits(torch.compile(call_all, fullgraph=True)(compiled), call_all(eager))
    assert_same_bits(
        *([kwargs.get("residual") for kwargs in case_inputs] for case_inputs in (compiled, eager))
    )


@pytest.mark.gpu("producers")
@each_case
def test_graph_replay(case):
    inputs, new_inputs = case.make_inputs("cuda"), case.make_inputs("cuda")
    graph, result = capture_cuda_graph(lambda: case.run(inputs))
    for tensor, values in zip(inputs, new_inputs, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_same_bits([*result.values(), *inputs], [*case.run(new_inputs).values(), *new_inputs])
