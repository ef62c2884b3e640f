import math

import pytest
import torch

import bitlane
from bitlane.testing.moe_reference import check_routing
from support import GuardedOutput, raises_error

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(1, 1), (8, 2), (32, 32), (60, 4), (128, 8), (129, 8), (384, 8), (385, 10), (1024, 32)],
)
def test_matches_reference(device, experts, top_k, normalize, dtype):
    logits = (3 * torch.randn(3, 7, experts, device=device)).to(dtype)
    for weight_dtype in FLOAT_DTYPES:
        weights, ids = bitlane.route(logits, top_k, normalize=normalize, dtype=weight_dtype)
        assert (weights.dtype, ids.dtype, ids.shape) == (weight_dtype, torch.int64, (3, 7, top_k))
        check_routing(weights, ids, logits, normalize)


def test_ties_are_ordered_by_id_ignoring_zero_sign(device):
    logits = torch.full((1, 100), -1.0, device=device)
    logits[0, [70, 3, 38, 6]] = torch.tensor([0.0, -0.0, 0.0, -0.0], device=device)
    weights, ids = bitlane.route(logits, 6)
    assert ids.tolist() == [[3, 6, 38, 70, 0, 1]]
    assert weights[0, 0].item() == pytest.approx(1 / (4 + 2 / math.e))


def test_masked_experts_rank_last_with_zero_weight(device):
    logits = torch.full((1, 40), -math.inf, device=device)
    logits[0, 35] = -1e30
    weights, ids = bitlane.route(logits, 3, normalize=False)
    assert (ids.tolist(), weights.tolist()) == ([[35, 0, 1]], [[1, 0, 0]])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("non_finite", [math.nan, -math.nan, math.inf])
def test_non_finite_logit_affects_only_its_token(device, non_finite, dtype):
    logits = torch.randn(3, 64).to(dtype)
    logits[1, 50] = non_finite
    weights, ids = bitlane.route(logits.to(device), 4)
    assert weights.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]
    assert ids[1, 0] == 50
    assert len(ids[1].unique()) == 4


def test_no_out_of_bounds_writes(device):
    weights, ids = GuardedOutput(5, 3, device), GuardedOutput(5, 3, device, torch.int64)
    logits = torch.randn(5, 99, device=device)[:, 1:78]
    bitlane.route(logits, 3, out=(weights.out, ids.out))
    check_routing(weights.out, ids.out, logits, True)
    weights.assert_margin_intact()
    ids.assert_margin_intact()


def test_invalid_arguments_are_rejected(device):
    logits = torch.zeros(2, 8, device=device)
    for message, call in {
        "top_k must be from 1 to 8, got 9": lambda: bitlane.route(logits, 9),
        "top_k must be from 1 to 32, got -1": lambda: bitlane.route(logits, -1),
        "logits must be from 1 to 1024, got 1032": lambda: bitlane.route(logits.repeat(1, 129), 2),
        "logits must have dtype": lambda: bitlane.route(logits.int(), 2),
        "topk_weights must have dtype": lambda: bitlane.route(logits, 2, dtype=torch.int32),
        "out must have rows of top_k, 2": lambda: bitlane.route(logits, 2, out=(logits, logits)),
        "must not overlap logits": lambda: bitlane.route(logits, 8, out=(logits, logits.long())),
    }.items():
        with raises_error(message):
            call()
