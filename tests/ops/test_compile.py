import pytest
import torch

from calls import CALLS, make_inputs, record_operator_calls
from support import assert_same_bits


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name, monkeypatch):
    # opcheck finds mutations with allclose, which PyTorch does not implement for float8.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )
    for operator, arguments in record_operator_calls(name, 20, device):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_fullgraph_compile_with_dynamic_row_count(device):
    def call_all(inputs):
        return [call(inputs) for call in CALLS.values()]

    torch.compiler.reset()
    compiled = torch.compile(call_all, fullgraph=True)
    for rows in (20, 33, 150):
        inputs = make_inputs(rows, device)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 150 else "default"):
            assert_same_bits(compiled(inputs), call_all(inputs))
