"""Tests `generate` on quantized models, eager and compiled."""

from functools import wraps
from types import SimpleNamespace

import pytest
import torch

import bitlane
from bitlane.testing import reference
from models import make_prompt, make_random_model, transformers

pytest.importorskip("bitlane.transformers")
DECODE_STEP_COUNT = 7  # Excludes the prefill step.


def make_compile_options(device):
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def run_generate(model, **options):
    """Returns the sequences and each step's logits, for a batch with a padded second prompt."""
    tokens = make_prompt(model.device)
    tokens[1, :5] = 0
    out = model.generate(
        tokens,
        attention_mask=tokens != 0,
        max_new_tokens=DECODE_STEP_COUNT + 1,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return out.sequences, torch.stack(out.logits, 1)


@pytest.mark.parametrize(("model_type", "format"), [("qwen3", "fp8_block"), ("qwen3_moe", "nvfp4")])
@pytest.mark.parametrize("compiled", [False, True])
def test_generate(device, model_type, format, compiled):
    # Top-k selects every expert, so a near tie cannot route the two runs differently.
    # FP8 rounding amplifies their differences in each layer, so the FP8 model has one layer.
    overrides = (
        {"num_experts_per_tok": 6} if model_type == "qwen3_moe" else {"num_hidden_layers": 1}
    )
    model = make_random_model(model_type, **overrides)
    bitlane.quantize_model(model, format, device=device)
    options = make_compile_options(device) if compiled else {}
    torch._dynamo.utils.counters.clear()
    tokens, logits = run_generate(model, **options)
    counters = torch._dynamo.utils.counters
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (
        compiled,
        0,
    )

    mask = torch.ones_like(tokens)
    mask[1, :5] = 0
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    expected = model(tokens, mask, positions, use_cache=False).logits[:, 11:-1].float()
    bound = (0.25 if format == "fp8_block" else 0.08) * float(expected.square().mean().sqrt())
    torch.testing.assert_close(logits, expected, rtol=0, atol=bound)
    assert reference.compute_relative_error(logits, expected.double()) < 0.04


def record_guarded_steps(model):
    """Returns a list that gets one item for each step of `model` that evaluates Dynamo's guards."""
    compiled, steps = model._compiled_call, []

    @wraps(compiled)
    def record_step(**inputs):
        steps.append(None)
        return compiled(**inputs)

    model._compiled_call = record_step
    return steps


@pytest.mark.parametrize(
    ("model_type", "overrides", "guarded_step_count"),
    [("qwen3_moe", {}, 2), ("gemma3_text", {"sliding_window": 15}, DECODE_STEP_COUNT)],
    ids=["full attention", "sliding window overflow"],
)
def test_guard_skipping_is_bitwise_equal(device, model_type, overrides, guarded_step_count):
    model = bitlane.quantize_model(
        make_random_model(model_type, **overrides), "nvfp4", device=device
    )
    options = make_compile_options(device)
    first = run_generate(model, **options)[1]
    steps = record_guarded_steps(model)
    second = run_generate(model, **options)[1]
    assert len(steps) == guarded_step_count
    model.skips_dynamo_guards = False
    expected = run_generate(model, **options)[1]
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)


def test_model_mutation_affects_next_call(device):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    options = make_compile_options(device)
    run_generate(model, **options)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    assert not run_generate(model, **options)[1].any()


@pytest.mark.parametrize("callback", ["processor", "criterion", "streamer", "prefix function"])
def test_model_mutation_in_callback_affects_next_step(device, callback):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    steps = []

    def zero_head_at_step_5(result):
        steps.append(None)
        # The prefix function runs once per sequence in each step.
        if len(steps) == (10 if callback == "prefix function" else 5):
            model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight), False)
        return result

    streamer = SimpleNamespace(put=zero_head_at_step_5, end=lambda: None)
    options = {
        "processor": {"logits_processor": [lambda _, scores: zero_head_at_step_5(scores)]},
        "criterion": {"stopping_criteria": [lambda ids, _: zero_head_at_step_5(ids[:, 0] < 0)]},
        "streamer": {"streamer": streamer},
        "prefix function": {"prefix_allowed_tokens_fn": lambda *_: zero_head_at_step_5([1, 2])},
    }
    logits = run_generate(model, **make_compile_options(device), **options[callback])[1]
    assert logits[:, 0].any()
    assert not logits[:, -1].any()


def test_hooks_run_on_every_step(device):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    hook_calls = []
    model.model.norm.register_forward_hook(lambda *_: hook_calls.append(None))
    run_generate(model, **make_compile_options(device))
    assert len(hook_calls) == DECODE_STEP_COUNT + 1


def test_custom_decode_loop_keeps_dynamo_guards():
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4")
    step = model.get_compiled_call(make_compile_options("cpu")["compile_config"])
    for _ in range(3):
        assert step(input_ids=make_prompt(), use_cache=False).logits.any()
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    assert not step(input_ids=make_prompt(), use_cache=False).logits.any()
