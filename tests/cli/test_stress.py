"""Tests `bitlane stress`, and that its guard regions detect out-of-bounds writes."""

import pytest
import torch

import bitlane
from bitlane import cli
from bitlane.ops import norms
from bitlane.testing import stress
from bitlane.testing.reference import Mismatch
from bitlane.testing.stress.guards import Guards

NORM_CASE_INDEX = next(index for index, case in enumerate(stress.CASES) if case.__name__ == "norm")


def test_random_cases_pass(capsys):
    assert cli.main(["stress", "--cases", "200"]) == 0
    assert "200 cases passed" in capsys.readouterr().out


def get_preceding_element(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() - 1)


@pytest.mark.parametrize(
    "inject_fault",
    [
        lambda x, result: get_preceding_element(result).zero_(),
        lambda x, result: get_preceding_element(x).zero_(),
        lambda x, result: x[0, 0, 0].add_(1),
        lambda x, result: result[(0,) * result.dim()].view(1).view(torch.uint8).bitwise_xor_(0x44),
    ],
    ids=["before the result", "before the input", "in the input", "a wrong value"],
)
def test_out_of_bounds_write_or_wrong_value_fails(inject_fault, monkeypatch, capsys):
    def wrap_with_fault(function):
        def call(x, **options):
            result = function(x, **options)
            values = result[0] if "gate" in options else result
            inject_fault(x, getattr(values, "codes", values))
            return result

        return call

    for name in ("rms_norm", "layer_norm"):
        monkeypatch.setattr(norms, name, wrap_with_fault(getattr(norms, name)))
    assert cli.main(["stress", "--first", str(NORM_CASE_INDEX), "--cases", "1"]) == 1
    output = capsys.readouterr()
    assert f"Case {NORM_CASE_INDEX}, norm: " in output.out
    assert "--seed 0 --first NUMBER" in output.err


def test_gaps_between_rows_are_guarded():
    guards = Guards()
    out = guards.allocate_output(torch.empty(2, 4), [8, 1]).zero_()
    guards.check()
    out.as_strided((1,), (1,), out.storage_offset() + 5).zero_()
    with pytest.raises(Mismatch, match="byte 20 of a buffer of 48 bytes"):
        guards.check()


@pytest.mark.gpu
def test_workspace_is_guarded():
    a = torch.ones(8, 64, device="cuda")
    out = torch.empty(8, 8, device="cuda")
    with Guards() as guards:
        bitlane.dense_gemm(a, a, split_k=2, out=out)
    assert guards.get_buffer_count() == 1
