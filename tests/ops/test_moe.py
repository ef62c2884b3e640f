"""Tests of the MoE layer."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import bitlane
from bitlane import QuantizedWeight
from bitlane.testing import moe_reference, reference
from bitlane.testing.families.moe import Model, make_random_experts, sample_typical_routing
from support import (
    FP8,
    GuardedOutput,
    assert_row_values,
    assert_same_bits,
    capture_cuda_graph,
    raises_error,
)

FORMATS = ["fp8_block", "nvfp4"]
SMALL_MODEL = Model("", experts=6, hidden=272, intermediate=192, top_k=3)
parametrize_format = pytest.mark.parametrize("format", FORMATS)


def make_layer(
    device, format, tokens=50, model=SMALL_MODEL, skew=0, dtype=torch.bfloat16, **options
):
    """Returns the positional arguments of `moe` as a list."""
    x = torch.randn(tokens, model.hidden, device=device).to(dtype)
    ids = sample_typical_routing(model, tokens, skew).to(device)
    weights = torch.rand(ids.shape, device=device)
    return [x, *make_random_experts(model, format, device, **options), ids, weights]


def run_and_check(arguments, **options):
    result = bitlane.moe(*arguments, **options)
    for unsupported_option in ("out", "workspace", "total_experts"):
        options.pop(unsupported_option, None)
    moe_reference.check(result, moe_reference.compute_moe(*arguments, **options))
    return result


def make_biases(arguments):
    x, gate_up, down, *_ = arguments
    return {
        "gate_up_bias": torch.randn(gate_up.shape[:2]).to(x),
        "down_bias": torch.randn(down.shape[:2]).to(x),
    }


@parametrize_format
@pytest.mark.parametrize("tokens", [1, 50, 700])
@pytest.mark.parametrize("skew", [0, 2])
def test_uniform_and_skewed_routing(moe_device, format, tokens, skew):
    run_and_check(make_layer(moe_device, format, tokens, skew=skew))


def check_gemm_variant(device, format, gated):
    model = Model("", experts=5, hidden=1040, intermediate=400, top_k=2)
    arguments = make_layer(device, format, 330, model, skew=2, gated=gated)
    options = {"limit": 1.5} if gated else {"activation": "relu2"}
    run_and_check(arguments, **options, **make_biases(arguments))


@pytest.mark.parametrize("gated", [True, False])
def test_fp8_gemm_variants(gemm_device, gated):
    check_gemm_variant(gemm_device, "fp8_block", gated)


@pytest.mark.parametrize("gated", [True, False])
def test_mixed_input_gemm_variants(mixed_input_device, gated):
    check_gemm_variant(mixed_input_device, "nvfp4", gated)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("format", "options"),
    [("fp8_block", {}), ("nvfp4", {}), ("e0m3", {}), ("e0m3", {"rotate": True})],
)
@pytest.mark.parametrize("tokens", [3, 300])
def test_formats_and_dtypes(device, format, options, dtype, tokens):
    arguments = make_layer(device, format, tokens, dtype=dtype, **options)
    arguments[3:] = arguments[3].long(), arguments[4].to(dtype)
    assert run_and_check(arguments, **make_biases(arguments)).dtype == dtype


@parametrize_format
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai"])
@pytest.mark.parametrize("options", [{}, {"limit": 0.75}])
def test_activations(device, format, activation, options):
    run_and_check(make_layer(device, format), activation=activation, **options)


@pytest.mark.parametrize("options", [("fp8_block",), ("fp8", 0.01)])
def test_prequantized_fp8_input(device, options):
    x, *other_arguments = make_layer(device, "fp8_block")
    quantized = bitlane.quantize(x, options[0], global_scale=(*options, None)[1])
    result = run_and_check([quantized, *other_arguments])
    if options[0] == "fp8_block":
        assert_same_bits(result, bitlane.moe(x, *other_arguments))


def test_fp8_is_close_to_fp32_reference(device):
    model = Model("", experts=4, hidden=512, intermediate=256, top_k=2)
    x, gate_up, down, ids, weights = arguments = make_layer(device, "fp8_block", 64, model)
    gate, up = (gate_up.dequantize()[ids] @ x.float()[:, None, :, None]).chunk(2, -2)
    results = (down.dequantize()[ids] @ (F.silu(gate) * up))[..., 0]
    expected = (weights[..., None] * results).sum(1)
    assert reference.compute_relative_error(bitlane.moe(*arguments), expected) < 5e-2


@parametrize_format
@pytest.mark.parametrize("expert", [0, 5])
def test_all_tokens_routed_to_one_expert(moe_device, format, expert):
    arguments = make_layer(moe_device, format, 200)
    arguments[3].fill_(expert)
    run_and_check(arguments)


@parametrize_format
@pytest.mark.parametrize("top_k", range(1, 17))
def test_top_k_values(device, format, top_k):
    run_and_check(make_layer(device, format, 21, Model("", 20, 128, 64, top_k)))


@parametrize_format
@pytest.mark.parametrize("tokens", [2, 400])
def test_1024_experts(moe_device, format, tokens):
    run_and_check(make_layer(moe_device, format, tokens, Model("", 1024, 64, 32, 4)))


@parametrize_format
def test_non_local_ids_and_their_weights_are_ignored(moe_device, format):
    arguments = make_layer(moe_device, format)
    non_local_ids = torch.tensor([-1, 9, 16, 2**32 + 12, -(2**32) + 12, -(2**63), 2**63 - 1])
    ids = arguments[3].long() + 10
    is_non_local = torch.rand_like(arguments[4]) < 0.5
    is_non_local[0] = True
    arguments[3] = torch.where(
        is_non_local, non_local_ids[torch.randint(7, ids.shape)].to(ids), ids
    )
    arguments[4][is_non_local] = math.nan
    result = run_and_check(arguments, first_expert=10, total_experts=64, **make_biases(arguments))
    assert result.isfinite().all()
    assert_row_values(result[:1], [0])
    assert_row_values(bitlane.moe(*arguments, first_expert=1000), [0] * len(ids))


@parametrize_format
def test_expert_shards_sum_to_full_result(device, format):
    x, gate_up, down, *routing = arguments = make_layer(device, format)

    def get_shard(weight, first_expert):
        tensors = {
            name: t[first_expert : first_expert + 2] for name, t in weight.state_dict().items()
        }
        return QuantizedWeight.from_state_dict(tensors, format, weight.gated)

    partial_results = [
        bitlane.moe(
            x,
            get_shard(gate_up, first_expert),
            get_shard(down, first_expert),
            *routing,
            first_expert=first_expert,
        )
        for first_expert in (0, 2, 4)
    ]
    moe_reference.check(
        sum(part.float() for part in partial_results), moe_reference.compute_moe(*arguments)
    )


@parametrize_format
@pytest.mark.parametrize("tokens", [5, 400])
@pytest.mark.parametrize("options", [{}, {"activation": "relu2"}, {"limit": 1.0}])
def test_nan_affects_only_its_row(device, format, tokens, options):
    arguments = make_layer(device, format, tokens)
    expected = bitlane.moe(*arguments, **options)
    arguments[0][3, 200] = math.nan
    result = bitlane.moe(*arguments, **options)
    assert result[3].isnan().all()
    result[3] = expected[3]
    assert_same_bits(result, expected)


@parametrize_format
def test_zero_input_produces_exact_zeros(device, format):
    x, *other_arguments = make_layer(device, format, 4)
    assert_row_values(bitlane.moe(x.zero_(), *other_arguments), [0] * 4)


@parametrize_format
@pytest.mark.parametrize(("activation", "expected"), [("silu", 99.995), ("swiglu_oai", 110)])
def test_limit_clamps_gate_and_up(device, format, activation, expected):
    """Gate and up are both 20, and the down projection computes the mean."""
    with torch.device(device):
        gate_up = bitlane.quantize_weight(torch.full((1, 256, 128), 20 / 128), format, gated=True)
        down = bitlane.quantize_weight(torch.full((1, 128, 128), 1 / 128), format)
        ids, weights = torch.zeros(2, 1).int(), torch.ones(2, 1)
        x = torch.ones(2, 128).half()
    result = bitlane.moe(x, gate_up, down, ids, weights, activation=activation, limit=10)
    assert_row_values(result, [torch.tensor(expected).half().item()] * 2)


@parametrize_format
def test_views_and_leading_axes(device, format):
    x, gate_up, down, ids, weights = arguments = make_layer(device, format, 12)
    strided = [F.pad(t, (0, pad))[:, : t.shape[1]] for t, pad in ((x, 16), (ids, 3), (weights, 1))]
    guarded = GuardedOutput(*x.shape, device)
    result = bitlane.moe(strided[0], gate_up, down, *strided[1:], out=guarded.out)
    assert_same_bits(result, run_and_check(arguments))
    guarded.assert_margin_intact()
    x, ids, weights = (t.view(3, 4, -1) for t in (x, ids, weights))
    assert_same_bits(bitlane.moe(x, gate_up, down, ids, weights).flatten(0, 1), result)


@pytest.mark.parametrize(
    ("format", "options"), [("fp8_block", {}), ("nvfp4", {}), ("e0m3", {"rotate": True})]
)
@pytest.mark.parametrize("fill_byte", [0x7F, 0xFF])
def test_uninitialized_workspace_of_queried_size(device, format, options, fill_byte):
    arguments = make_layer(device, format, **options)
    size = bitlane.moe_scratch_bytes(50, SMALL_MODEL.top_k, arguments[2])
    memory = torch.full((size + 512,), fill_byte, dtype=torch.uint8, device=device)
    result = bitlane.moe(*arguments, first_expert=2, workspace=memory[256:-256])
    assert_same_bits(result, bitlane.moe(*arguments, first_expert=2))
    assert (memory[:256] == fill_byte).all()
    assert (memory[-256:] == fill_byte).all()
    with raises_error(f"workspace must have at least {size} bytes, got {size - 1}"):
        bitlane.moe(*arguments, workspace=memory[: size - 1])


@given(
    format=st.sampled_from(FORMATS),
    tokens=st.integers(1, 300),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 24), st.integers(2, 24), st.integers(1, 5)),
)
def test_random_shapes_with_duplicate_and_non_local_ids(device, format, tokens, sizes):
    torch.manual_seed(0)
    experts, hidden, intermediate, top_k = sizes
    model = Model("", experts, 16 * hidden, 16 * intermediate, 1)
    x, gate_up, down, *_ = make_layer(device, format, tokens, model)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    run_and_check([x, gate_up, down, ids, torch.randn(ids.shape, device=device)])


@pytest.mark.gpu
@parametrize_format
@pytest.mark.parametrize("tokens", [3, 100, 5000])
def test_results_are_deterministic(format, tokens):
    arguments = make_layer("cuda", format, tokens, Model("", 4, 4096, 256, 3))
    first_result = bitlane.moe(*arguments)
    assert all(torch.equal(bitlane.moe(*arguments), first_result) for _ in range(200))


@pytest.mark.gpu
@parametrize_format
def test_graph_replay_with_changed_routing(format):
    arguments = make_layer("cuda", format, 150)
    graph, result = capture_cuda_graph(lambda: bitlane.moe(*arguments))
    ids = arguments[3]
    for routing in (ids * 0 + 4, ids * 0 - 1, ids % 2 * 5, torch.randint_like(ids, 9)):
        ids.copy_(routing)
        graph.replay()
        assert_same_bits(result, run_and_check(arguments))


@pytest.mark.gpu
@parametrize_format
def test_allocates_only_output_and_workspace(format):
    arguments = make_layer("cuda", format, 64)
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    result = bitlane.moe(*arguments)
    required_bytes = result.nbytes + bitlane.moe_scratch_bytes(64, SMALL_MODEL.top_k, arguments[2])
    assert 0 <= torch.cuda.max_memory_allocated() - allocated_before - required_bytes < 512


@pytest.mark.gpu
def test_offsets_exceed_32_bits():
    """Both the outputs of the expanded rows and the expert weights exceed 2^32 bytes."""
    with torch.device("cuda"):
        x = torch.randn(40000, 7168).bfloat16()
        ids = torch.full((len(x), 8), 296)
        weights = []
        for shape, gated in (((2048, 7168), True), ((7168, 1024), False)):
            last_expert = bitlane.quantize_weight(torch.randn(1, *shape) / 64, "fp8_block", gated)
            codes = torch.zeros(297, *shape, dtype=FP8)
            codes[-1] = last_expert.codes[0]
            weights.append(
                QuantizedWeight(codes, last_expert.scales.expand(297, -1, -1), "fp8_block", gated)
            )
        topk_weights = torch.rand(ids.shape)
    result = bitlane.moe(x, *weights, ids, topk_weights)
    expected = moe_reference.compute_moe(x[-50:], *weights, ids[-50:], topk_weights[-50:])
    moe_reference.check(result[-50:], expected)


def make_ones_weight(shape, device, format="fp8_block", gated=False):
    return bitlane.quantize_weight(torch.ones(shape, device=device), format, gated)


@pytest.mark.parametrize(
    ("make_overrides", "message"),
    [
        (lambda a, d: {"x": a["x"].float()}, "x must have dtype float16 or bfloat16, got float32"),
        (lambda a, d: {"x": a["x"][:, :256]}, "x and gate_up must be equal, got shapes (50, 256)"),
        (lambda a, d: {"gate_up": a["x"]}, "gate_up must be a QuantizedWeight, got Tensor"),
        (
            lambda a, d: {"gate_up": make_ones_weight((6, 384, 272), d)},
            "must be built with gated=True",
        ),
        (
            lambda a, d: {"gate_up": make_ones_weight((384, 272), d, gated=True)},
            "must have 3 dimensions",
        ),
        (
            lambda a, d: {"down": make_ones_weight((6, 272, 176), d)},
            "down must have shape (6, 272, 192)",
        ),
        (
            lambda a, d: {"down": make_ones_weight((6, 272, 192), d, "nvfp4")},
            "block FP8, got NVFP4",
        ),
        (lambda a, d: {"topk_ids": a["topk_ids"].float()}, "topk_ids must have dtype int32 or"),
        (lambda a, d: {"topk_ids": a["topk_ids"][1:]}, "topk_ids must have shape (50, 3), got (49"),
        (lambda a, d: {"topk_ids": a["topk_ids"][:, :0]}, "of topk_ids must be a positive"),
        (lambda a, d: {"topk_ids": a["topk_ids"].T.contiguous().T}, "must have contiguous rows"),
        (lambda a, d: {"topk_weights": a["topk_weights"][:, :2]}, "topk_weights must have shape"),
        (lambda a, d: {"activation": "tanh"}, "activation must be one of"),
        (lambda a, d: {"limit": 0}, "limit must be positive, got 0"),
        (lambda a, d: {"limit": math.nan}, "limit must be positive, got nan"),
        (lambda a, d: {"first_expert": -1}, "first_expert must be from 0 to 2147483641, got -1"),
        (lambda a, d: {"first_expert": 2**32}, "to 2147483641, got 4294967296"),
        (lambda a, d: {"total_experts": 5}, "total_experts must be at least 6"),
        (
            lambda a, d: {"down_bias": a["x"][:5]},
            "down_bias must have shape (6, 272), got (5, 272)",
        ),
        (lambda a, d: {"down_bias": a["x"][:6].half()}, "down_bias must have dtype bfloat16"),
        (lambda a, d: {"x": a["out"]}, "out must not overlap x"),
        (lambda a, d: {"x": a["x"].half()}, "out must have dtype float16, got bfloat16"),
    ],
)
def test_invalid_argument_leaves_output_unchanged(device, make_overrides, message):
    names = ("x", "gate_up", "down", "topk_ids", "topk_weights")
    arguments = dict(zip(names, make_layer(device, "fp8_block"), strict=True))
    arguments["out"] = torch.full_like(arguments["x"], 7)
    with raises_error(message):
        bitlane.moe(**arguments | make_overrides(arguments, device))
    assert (arguments["out"] == 7).all()


def test_fp4_experts_reject_quantized_input(device):
    x, *other_arguments = make_layer(device, "nvfp4")
    with raises_error("x must be 16-bit with 4-bit experts, got NVFP4"):
        bitlane.moe(bitlane.quantize(x, "nvfp4"), *other_arguments)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize(
    ("gate_up_value", "down_value", "expected"),
    [(0.25, 1, 16384), (4, 2**-10, 4096)],
    ids=["result of 131072", "activation of 262144"],
)
def test_no_fp16_overflow_before_routing_weight(
    moe_device, format, tokens, gate_up_value, down_value, expected
):
    with torch.device(moe_device):
        gate_up = bitlane.quantize_weight(
            torch.full((1, 256, 128), gate_up_value * 1.0), format, True
        )
        down = bitlane.quantize_weight(torch.full((1, 128, 128), down_value * 1.0), format)
        ids, weights = torch.zeros(tokens, 2).int(), torch.tensor([[1, -0.875]]).repeat(tokens, 1)
        result = bitlane.moe(torch.ones(tokens, 128).half(), gate_up, down, ids, weights)
    assert result.dtype is torch.float16
    assert (result == expected).all()
