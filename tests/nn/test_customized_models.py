"""Fusing layers never drops a hook, an override or an adapter, and never reuses a stale result."""

import copy
import sys
import warnings
from types import ModuleType

import pytest
import torch
from torch import nn

import bitlane
from bitlane.testing import reference
from models import compute_logits, make_prompt, make_random_model
from modules import Attention, GatedMlp, quantize_and_check_output
from support import assert_same_state, raises_error

HOOK_KINDS = [
    "forward_hook",
    "forward_pre_hook",
    "full_backward_hook",
    "full_backward_pre_hook",
    "state_dict_pre_hook",
    "state_dict_post_hook",
    "load_state_dict_pre_hook",
    "load_state_dict_post_hook",
]


def quantize_without_warnings(model, format="nvfp4", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bitlane.quantize_model(model, format, **options)


def double_output(module):
    forward = module.forward
    module.forward = lambda *arguments, **options: 2 * forward(*arguments, **options)


@pytest.mark.parametrize("kind", [*HOOK_KINDS, "instance forward"])
def test_customized_layer_is_skipped_with_warning(kind):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    if kind in HOOK_KINDS:
        getattr(model[0], f"register_{kind}")(lambda *_: None)
    else:
        double_output(model[0])
    with pytest.warns(UserWarning, match=r"The first is 0\.weight"):
        bitlane.quantize_model(model, "nvfp4")
    assert [type(layer) for layer in model] == [nn.Linear, bitlane.nn.Linear]


@pytest.mark.parametrize("path", ["0", "0.activate"])
@pytest.mark.parametrize("kind", ["hook", "instance forward"])
def test_customized_mlp_is_not_fused(path, kind):
    class Gate(nn.Module):
        def forward(self, gate, up):
            return nn.functional.silu(gate) * up

    model, calls = nn.Sequential(GatedMlp(Gate())), []
    if kind == "hook":
        model.get_submodule(path).register_forward_hook(lambda *_: calls.append(None))
    else:
        double_output(model.get_submodule(path))
    quantize_and_check_output(model, "cpu")
    assert type(model[0]) is GatedMlp
    assert len(calls) == (2 if kind == "hook" else 0)


def test_mlp_that_mutates_input_is_not_fused():
    class ScalingMlp(GatedMlp):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model = nn.Sequential(ScalingMlp(lambda gate, up: nn.functional.silu(gate) * up))
    assert type(bitlane.quantize_model(model, "nvfp4")[0]) is ScalingMlp


@pytest.mark.parametrize("kind", ["instance forward", "subclass", "activation hook"])
def test_customized_experts_and_router_are_not_replaced(kind):
    model = make_random_model("qwen3_moe")
    experts, router = model.model.layers[0].mlp.experts, model.model.layers[1].mlp.gate
    base_class, forward = type(experts), router.forward
    router.forward = override = lambda x: forward(-x)
    if kind == "subclass":
        methods = {"forward": lambda self, *inputs: 2 * base_class.forward(self, *inputs)}
        experts.__class__ = type("ScaledExperts", (base_class,), methods)
    elif kind == "activation hook":
        experts.act_fn.register_forward_hook(lambda *_: None)
    else:
        double_output(experts)
    with pytest.warns(UserWarning, match=r"The first is model\.layers\.0\.mlp\.experts"):
        bitlane.quantize_model(model, "nvfp4")
    assert model.model.layers[0].mlp.experts is experts
    assert router.forward is override


def test_fused_router_uses_updated_settings(device):
    original = make_random_model("qwen3_moe").float().to(device)
    model = bitlane.quantize_model(copy.deepcopy(original), "nvfp4")
    router, reference_router = (m.model.layers[0].mlp.gate for m in (model, original))
    router.norm_topk_prob = reference_router.norm_topk_prob = False
    x = torch.randn(50, 128, device=device)
    torch.testing.assert_close(router(x), reference_router(x))


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("kind", ["hook", "global hook", "instance forward", "replacement"])
def test_fused_mlp_uses_layer_customized_after_fusion(device, name, kind):
    model = nn.Sequential(GatedMlp(lambda gate, up: nn.functional.silu(gate) * up))
    quantize_and_check_output(fused := copy.deepcopy(model), device)
    state = fused.state_dict()
    unfused = bitlane.quantize_model(model[0], "nvfp4", device=device)
    model.load_state_dict(state)
    x, results = torch.randn(5, 32, device=device), []
    for block in (fused[0], unfused):
        layer = block.get_submodule(name)

        def double_layer_output(module, _, output, layer=layer):
            return 2 * output if module is layer else None

        if kind == "instance forward":
            double_output(layer)
        elif kind == "replacement":
            block.add_module(name, nn.Sequential(layer, nn.Tanh()))
        elif kind == "hook":
            layer.register_forward_hook(double_layer_output)
        hook = double_layer_output if kind == "global hook" else lambda *_: None
        with nn.modules.module.register_module_forward_hook(hook):
            results.append(block(x))
    assert reference.compute_relative_error(results[0], results[1].double()) < 0.005
    assert_same_state(fused[0].state_dict(), unfused.state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_projection_uses_input_mutated_in_place(device, mode):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    attention = model.model.layers[0].self_attn
    with mode():
        x = torch.randn(3, 128, device=device).bfloat16()
        attention.q_proj(x)
        x.data.normal_()
        assert torch.equal(attention.k_proj(x), attention.k_proj(x.clone()))


@pytest.mark.parametrize("path", ["q_proj", "q_norm"])
def test_attention_uses_input_mutated_by_hook(device, path):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    attention, inputs = model.model.layers[0].self_attn, []
    attention.register_forward_pre_hook(
        lambda _, __, options: inputs.append(options["hidden_states"]), with_kwargs=True
    )

    def zero_input(*_):
        inputs[-1].data.zero_()

    attention.get_submodule(path).register_forward_hook(zero_input)
    attention.o_proj.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    with torch.inference_mode():
        model(make_prompt(device))
    assert not inputs[-1].any()  # The V projection read the zeroed input.


def test_attention_runs_one_gemm_for_three_projections(device, monkeypatch):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", device=device)
    calls, linear = [], bitlane._ops.linear
    monkeypatch.setattr(bitlane._ops, "linear", lambda *inputs: calls.append(linear(*inputs)))
    compute_logits(model)
    assert len(calls) == 4 * len(model.model.layers)


def test_unknown_attention_class_keeps_separate_projections(device):
    class ScalingAttention(Attention):
        def forward(self, x):
            x = x.clone()
            query = self.q_proj(x)
            x.data.mul_(2)
            return query + self.k_proj(x) + self.v_proj(x)

    quantize_and_check_output(model := ScalingAttention(), device)
    assert len({float(t) for key, t in model.state_dict().items() if "scale_2" in key}) == 1


def make_lora_config(**options):
    peft = pytest.importorskip("peft")
    return peft, peft.LoraConfig(r=16, lora_alpha=16, init_lora_weights=False, **options)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"]}),
        ("llama", {"target_modules": r".*(v|down)_proj"}),
        ("llama", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj", "w2"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_adapter_with_quantized_target_is_rejected(model_type, options):
    peft, config = make_lora_config(**options)
    model = bitlane.quantize_model(make_random_model(model_type), "fp8_block", skip=["*.self_attn"])
    keys = model.state_dict().keys()
    for add_adapter in (peft.get_peft_model, type(model).add_adapter):
        with raises_error("an adapter must not target a quantized layer"):
            add_adapter(model, copy.deepcopy(config))
    assert model.state_dict().keys() == keys


def test_adapter_with_unquantized_targets_is_applied():
    peft, config = make_lora_config(target_modules=["q_proj"])
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4", skip=["*.self_attn"])
    before = compute_logits(model).double()
    assert (
        reference.compute_relative_error(compute_logits(peft.get_peft_model(model, config)), before)
        > 0.05
    )


@pytest.mark.parametrize("use_dora", [False, True])
def test_quantize_model_skips_adapters_and_output_layer(device, use_dora, tmp_path):
    peft, config = make_lora_config(target_modules=["q_proj", "up_proj"], use_dora=use_dora)
    original = peft.get_peft_model(make_random_model("qwen3"), config)
    model = quantize_without_warnings(copy.deepcopy(original), "fp8_block", device=device)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert type(layer.base_layer) is (nn.Linear if use_dora else bitlane.nn.Linear)
    assert type(layer.lora_A["default"]) is type(model.get_output_embeddings()) is nn.Linear
    assert (
        reference.compute_relative_error(compute_logits(model), compute_logits(original).double())
        < 0.12
    )

    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(make_random_model("qwen3"), tmp_path / "adapter")
    assert torch.equal(compute_logits(loaded), compute_logits(original))
    if not use_dora:
        with raises_error("a model must have no adapters to be saved whole"):
            model.base_model.model.save_pretrained(tmp_path / "whole")


def test_import_does_not_recompile_sliced_module_list(monkeypatch):
    bitlane.nn.Linear(16, 16, format="nvfp4")
    layers = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])
    compiled = torch.compile(lambda x: layers[:1][0](x) + 1, backend="eager", fullgraph=True)
    compiled(torch.zeros(1))
    monkeypatch.setitem(sys.modules, "diffusers.new_module", ModuleType("new_module"))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.zeros(1)) == 1
