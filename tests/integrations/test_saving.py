"""`save_pretrained` writes what bitlane and other loaders read correctly, or raises first."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch

import bitlane
from bitlane.testing import model_reference, reference
from models import (
    compute_logits,
    edit_json,
    edit_tensors,
    load_reference_model,
    load_tensors,
    make_prompt,
    make_random_model,
    save_checkpoint,
    transformers,
)
from support import assert_same_state, raises_error

integration = pytest.importorskip("bitlane.transformers")
each_format = pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])


def assert_round_trip(model, directory, model_class=transformers.AutoModelForCausalLM):
    model.save_pretrained(directory)
    loaded = integration.from_pretrained(directory, model_class=model_class)
    assert_same_state(loaded.state_dict(), model.state_dict())
    expected = model(make_prompt())[0].double()
    # Loading can fuse layers that were quantized separately, which skips a rounding to bf16.
    assert reference.compute_relative_error(loaded(make_prompt())[0].detach(), expected) < 0.03


def assert_save_rejected(model, message, directory, **options):
    with raises_error(message):
        model.save_pretrained(directory / "rejected", **options)
    assert not (directory / "rejected").exists()


@each_format
@pytest.mark.parametrize(
    "path", ["model", "model.layers", "model.layers.1.self_attn", "model.layers.0.mlp"]
)
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_partially_quantized_model_round_trips(model_type, path, format, tmp_path):
    model = make_random_model(model_type)
    bitlane.quantize_model(model.get_submodule(path), format)
    assert_round_trip(model, tmp_path)


@each_format
def test_quantized_submodel_round_trips(format, tmp_path):
    model = bitlane.quantize_model(make_random_model("qwen3_moe"), format)
    assert_round_trip(model.model, tmp_path / "submodel", transformers.AutoModel)
    assert_round_trip(model, tmp_path / "full_model")


def test_wrapped_model_round_trips(tmp_path):
    wrapper = bitlane.quantize_model(torch.nn.Sequential(make_random_model("mixtral")), "fp8_block")
    assert type(wrapper[0].lm_head) is torch.nn.Linear
    assert_round_trip(wrapper[0], tmp_path)


@each_format
@pytest.mark.parametrize("failing_call", [2, 4])
def test_model_round_trips_after_failed_quantization(format, failing_call, tmp_path, monkeypatch):
    model, calls, quantize = make_random_model("deepseek_v3"), [], bitlane.nn.PackedModule.quantize

    def fail_once(*arguments, **options):
        calls.append(None)
        if len(calls) == failing_call + 1:
            raise torch.OutOfMemoryError
        return quantize(*arguments, **options)

    monkeypatch.setattr(bitlane.nn.PackedModule, "quantize", fail_once)
    with pytest.raises(torch.OutOfMemoryError):
        bitlane.quantize_model(model, format)
    assert_round_trip(model, tmp_path / "partial")
    assert_round_trip(bitlane.quantize_model(model, format), tmp_path / "resumed")


def test_save_module_created_before_transformers_import(tmp_path):
    program = """
import sys, torch, bitlane
layer = bitlane.nn.Linear(128, 128, False, format="fp8_block").quantize({"weight": torch.eye(128)})
from transformers import LlamaConfig, LlamaModel
model = LlamaModel(LlamaConfig(vocab_size=16, hidden_size=128, intermediate_size=16, num_hidden_layers=1))
model.layers[0].self_attn.o_proj = layer
model.save_pretrained(sys.argv[1])
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())


def test_replaced_projection_is_saved(tmp_path):
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4")
    model.model.layers[0].self_attn.k_proj = torch.nn.Linear(128, 128, False, dtype=torch.bfloat16)
    assert_round_trip(model, tmp_path)


def test_qkv_linear_state_dict_round_trips():
    model = bitlane.quantize_model(make_random_model("qwen3"), "nvfp4")
    first, second = (layer.self_attn.qkv_proj for layer in model.model.layers)
    second.load_state_dict(first.state_dict())
    assert "v_proj.weight_scale_2" in first.state_dict()
    assert_same_state(second.state_dict(), first.state_dict())


def test_unquantized_model_with_shared_config_round_trips(tmp_path):
    unquantized = make_random_model("qwen3")
    bitlane.quantize_model(
        copy.deepcopy(unquantized, {id(unquantized.config): unquantized.config}), "nvfp4"
    )
    unquantized.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(loaded.state_dict(), unquantized.state_dict())


def test_unloadable_models_are_rejected(tmp_path):
    mixed = make_random_model("qwen3")
    for layer, format in zip(mixed.model.layers, ("nvfp4", "fp8_block"), strict=True):
        bitlane.quantize_model(layer, format)
    assert_save_rejected(mixed, "must have one format and layout", tmp_path)

    mixtral = make_random_model("mixtral")
    bitlane.quantize_model(mixtral.model.layers, "nvfp4")
    assert_save_rejected(mixtral, "experts must have the layers ('w1', 'w3', 'w2')", tmp_path)

    tied = make_random_model("llama")
    tied.lm_head = bitlane.nn.Linear(128, 192, False, format="nvfp4")
    assert_save_rejected(tied, "lm_head must have weights", tmp_path)
    tied.lm_head.quantize(tied.model.embed_tokens.state_dict())
    assert_save_rejected(tied, "as its weight is tied", tmp_path)


def test_state_dict_argument_must_match_the_model(tmp_path):
    unquantized, quantized = make_random_model("qwen3"), make_random_model("qwen3")
    bitlane.quantize_model(quantized, "fp8_block")
    assert_save_rejected(
        unquantized, "must not hold FP8", tmp_path, state_dict=quantized.state_dict()
    )
    assert_save_rejected(
        quantized, "must have the dtype", tmp_path, state_dict=unquantized.state_dict()
    )
    state = quantized.state_dict() | {"model.norm.weight": torch.zeros(128)}
    quantized.save_pretrained(tmp_path, state_dict=state)
    assert not load_tensors(tmp_path)["model.norm.weight"].any()


def test_non_transformers_models_are_rejected(tmp_path):
    class HubModel(torch.nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        pass

    class CustomModel(torch.nn.Sequential):
        def save_pretrained(self, directory):
            directory.mkdir()

    class DiffusionModel(pytest.importorskip("diffusers").ModelMixin):
        pass

    for model in (HubModel(), DiffusionModel(), CustomModel()):
        model.block = torch.nn.Sequential(torch.nn.Linear(32, 32))
        bitlane.quantize_model(model if type(model) is CustomModel else model.block, "fp8_block")
        assert_save_rejected(model, "only for a model of transformers", tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe", "gpt_oss"])
def test_num_parameters_counts_quantized_weights(model_type):
    model = make_random_model(model_type)
    counts = [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)]
    bitlane.quantize_model(model, "nvfp4")
    assert [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)] == counts
    assert model.num_parameters(only_trainable=True) == 0


@pytest.mark.parametrize(
    "names",
    [
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    ],
)
def test_fusable_layers_share_global_scale(device, names):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 16) for name in (*names, "o_proj")})
    model[names[-1]].weight.data[0, 0] = 21
    bitlane.quantize_model(model, "nvfp4", device=device)
    *shared_scales, independent_scale = (
        float(layer.state_dict()["weight_scale_2"]) for layer in model.values()
    )
    assert shared_scales == [21 / (6 * 448)] * len(names)
    assert independent_scale < shared_scales[0] / 10


def test_differing_global_scales_of_fused_layers_are_rejected(tmp_path):
    model = make_random_model("qwen3")
    model.model.layers[0].self_attn.k_proj.weight[0, 0] = 1
    bitlane.quantize_model(model.model.layers, "nvfp4", skip=["*.k_proj"])
    bitlane.quantize_model(model.model.layers, "nvfp4")
    assert_save_rejected(model, "k_proj.weight_scale_2 must be equal", tmp_path)


def make_vision_language_model():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "num_attention_heads": 2, **sizes},
        text_config={"model_type": "llama", "vocab_size": 192, "num_attention_heads": 2, **sizes},
    )
    return transformers.LlavaForConditionalGeneration(config).bfloat16().eval()


def test_vision_tower_is_quantized_only_explicitly(tmp_path, recwarn):
    model = bitlane.quantize_model(make_vision_language_model(), "fp8_block")
    keys = [key for key in model.state_dict() if key.endswith("scale_inv")]
    assert keys
    assert all("language_model" in key for key in keys)
    assert not [warning for warning in recwarn if "stay unquanti" in str(warning.message)]
    model.model.vision_tower.save_pretrained(tmp_path / "tower")
    assert "quantization_config" not in (tmp_path / "tower" / "config.json").read_text()
    bitlane.quantize_model(model.model.vision_tower, "fp8_block")
    assert_round_trip(model, tmp_path / "full_model", transformers.AutoModelForImageTextToText)
    assert (tmp_path / "full_model" / "config.json").read_text().count("quantization_config") == 1


def test_hf_quant_config_matches_latest_save(tmp_path):
    model = bitlane.quantize_model(
        make_random_model("qwen3"), "nvfp4", skip=["*.0.self_attn.o_proj"]
    )
    model.save_pretrained(tmp_path)
    content = json.loads((tmp_path / "hf_quant_config.json").read_text())
    assert content["producer"]["name"] == "modelopt"
    assert content["quantization"] == {
        "quant_algo": "W4A16_NVFP4",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": ["model.embed_tokens", "model.layers.0.self_attn.o_proj", "lm_head"],
    }
    edit_json(tmp_path / "config.json", lambda config_dict: config_dict.pop("quantization_config"))
    assert torch.equal(compute_logits(integration.from_pretrained(tmp_path)), compute_logits(model))
    make_random_model("qwen3").save_pretrained(tmp_path)
    assert not (tmp_path / "hf_quant_config.json").exists()


@pytest.mark.parametrize(("algorithm", "expected"), [("W4A16_NVFP4", False), ("NVFP4", True)])
def test_only_config_enables_w4a4(algorithm, expected, tmp_path):
    save_checkpoint(make_random_model("qwen3"), "nvfp4", False, tmp_path)
    edit_json(
        tmp_path / "config.json", lambda s: s["quantization_config"].update(quant_algo=algorithm)
    )
    assert (
        integration.from_pretrained(tmp_path).model.layers[0].mlp.quantizes_activations is expected
    )


def test_compressed_nvfp4_experts_are_neither_saved_nor_misread(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = make_random_model("qwen3_moe")
    save_checkpoint(model, "nvfp4", True, tmp_path / "third_party")
    assert_save_rejected(model, "compressed_tensors=False", tmp_path)
    with raises_error("Load this checkpoint with bitlane.transformers.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "third_party")
    integration.from_pretrained(tmp_path / "third_party").save_pretrained(tmp_path / "resaved")
    assert_same_state(load_tensors(tmp_path / "resaved"), load_tensors(tmp_path / "third_party"))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [("qwen3", {"intermediate_size": 192}), ("qwen3_moe", {"moe_intermediate_size": 208})],
)
def test_saved_partial_fp8_blocks_load_in_transformers(model_type, sizes, tmp_path):
    original = make_random_model(model_type, **sizes)
    bitlane.quantize_model(copy.deepcopy(original), "fp8_block").save_pretrained(tmp_path)
    dequantized_model = load_dequantized(tmp_path)
    for name, expected in load_reference_model(tmp_path).state_dict().items():
        torch.testing.assert_close(
            dequantized_model.get_parameter(name).float(), expected, rtol=2**-7, atol=0
        )
        assert (
            reference.compute_relative_error(expected, original.get_parameter(name).double()) < 0.03
        )

    bitlane.quantize_model(original.model.layers, "fp8_block")
    assert_save_rejected(original, "Give the whole model to quantize_model", tmp_path)


def load_dequantized(directory):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(directory, quantization_config=config)


def test_stock_loader_rejects_third_party_partial_fp8_blocks(tmp_path):
    save_checkpoint(make_random_model("qwen3", intermediate_size=192), "fp8_block", False, tmp_path)
    key = "model.layers.1.mlp.down_proj.weight_scale_inv"
    edit_tensors(tmp_path, lambda tensors: tensors[key][0, 1].mul_(2))
    with raises_error(
        f"misread {key}. Load this checkpoint with bitlane.transformers.from_pretrained"
    ):
        load_dequantized(tmp_path)


def test_stock_loader_rejects_unstackable_experts(tmp_path):
    save_checkpoint(make_random_model("gpt_oss"), "fp8_block", False, tmp_path)
    with raises_error("Load this checkpoint with bitlane.transformers.from_pretrained"):
        load_dequantized(tmp_path)


def test_ignored_key_pattern_count_is_independent_of_layer_count(tmp_path, monkeypatch):
    counts, finish = [], integration._loading.CheckpointLoader.load_quantized_weights

    def count_patterns(loading):
        counts.append(len(loading.model._keys_to_ignore_on_load_unexpected))
        finish(loading)

    monkeypatch.setattr(
        integration._loading.CheckpointLoader, "load_quantized_weights", count_patterns
    )
    for layer_count in (1, 12):
        model = make_random_model("qwen3", num_hidden_layers=layer_count)
        save_checkpoint(model, "nvfp4", False, tmp_path / str(layer_count))
        integration.from_pretrained(tmp_path / str(layer_count))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_module_comparison_detects_two_swapped_scales(name, tmp_path):
    model = make_random_model("qwen3")
    model.get_parameter(f"model.layers.1.{name}.weight")[:128, :128] *= 1.25
    save_checkpoint(model, "fp8_block", False, tmp_path)
    reference_model, key = load_reference_model(tmp_path), f"model.layers.1.{name}.weight_scale_inv"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key].flip(0, 1)}))
    errors = model_reference.compare_modules(
        integration.from_pretrained(tmp_path), reference_model, compute_logits
    ).output_errors
    wrong_module = re.sub(r"(?<=mlp)\..*", "", f"model.layers.1.{name}")
    assert [module for module, error in errors.items() if error > 0.01] == [wrong_module]
