"""Tests quantizing, saving, loading and running transformers models."""

import copy
import json
import subprocess
import sys

import pytest
import torch

import bitlane
from models import (
    MODEL_OVERRIDES,
    assert_matches_reference,
    compute_logits,
    edit_tensors,
    load_reference_model,
    load_tensors,
    make_prompt,
    make_random_model,
    transformers,
)
from support import assert_same_state

integration = pytest.importorskip("bitlane.transformers")
each_format = pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])


@each_format
@pytest.mark.parametrize("model_type", MODEL_OVERRIDES)
def test_quantize_save_and_load(device, model_type, format, tmp_path, recwarn):
    model = bitlane.quantize_model(make_random_model(model_type), format, device=device)
    assert not [warning for warning in recwarn if "unquantized" in str(warning.message)]
    assert all(t.dim() == 1 or len(t) <= 8 for t in model.model.layers.parameters())
    model.save_pretrained(tmp_path / "first", max_shard_size="150KB")
    assert_matches_reference(model, load_reference_model(tmp_path / "first"))

    loaded = integration.from_pretrained(tmp_path / "first", device_map=device)
    assert torch.equal(compute_logits(loaded), compute_logits(model))
    loaded.save_pretrained(tmp_path / "second")
    assert_same_state(load_tensors(tmp_path / "second"), load_tensors(tmp_path / "first"))
    first, second = (
        json.loads((tmp_path / n / "config.json").read_text()) for n in ("first", "second")
    )
    assert first["quantization_config"] == second["quantization_config"]


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe", "mixtral", "gpt_oss"])
def test_quantize_model_preserves_weight_positions(model_type, tmp_path):
    original = make_random_model(model_type)
    bitlane.quantize_model(copy.deepcopy(original), "fp8_block").save_pretrained(tmp_path)
    reference_state = load_reference_model(tmp_path).state_dict()
    for name, tensor in original.state_dict().items():
        torch.testing.assert_close(reference_state[name], tensor.float(), rtol=2**-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_low_precision_fp8_scales(device, dtype, tmp_path):
    bitlane.quantize_model(make_random_model("qwen3_moe"), "fp8_block").save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda ts: ts.update({k: t.to(dtype) for k, t in ts.items() if "scale" in k})
    )
    model = integration.from_pretrained(tmp_path, device_map=device)
    assert_matches_reference(model, load_reference_model(tmp_path))
    assert_same_state(model.state_dict(), load_tensors(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_load_with_dtype_then_move_to_device(device, dtype, tmp_path):
    bitlane.quantize_model(make_random_model("llama"), "nvfp4").save_pretrained(tmp_path)
    model = integration.from_pretrained(tmp_path, dtype=dtype).to(device)
    assert model.dtype is dtype
    assert_matches_reference(copy.deepcopy(model), load_reference_model(tmp_path))


def test_base_model_loads_with_skipped_layers(tmp_path):
    skip = ["*.0.mlp.experts", "*.1.self_attn.v_proj"]
    model = bitlane.quantize_model(make_random_model("qwen3_moe"), "nvfp4", skip=skip)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    class_names = [type(layer.mlp.experts).__name__ for layer in base.layers]
    assert class_names == ["Qwen3MoeExperts", "Experts"]
    assert type(base.layers[1].self_attn.v_proj) is torch.nn.Linear
    assert torch.equal(base(make_prompt())[0], model.model(make_prompt())[0])


def test_ignored_draft_head_is_accepted(tmp_path, monkeypatch):
    model = bitlane.quantize_model(make_random_model("qwen3"), "fp8_block")
    model.save_pretrained(tmp_path)
    codes = torch.zeros(16, 16, dtype=torch.float8_e4m3fn)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": codes}))
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", ["^mtp.*"])
    assert torch.equal(compute_logits(integration.from_pretrained(tmp_path)), compute_logits(model))


def test_save_disables_weight_merging(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, "head_dim": 32}
    config = transformers.AutoConfig.for_model("nomic_bert", num_hidden_layers=1, **sizes)
    model = bitlane.quantize_model(transformers.AutoModel.from_config(config).eval(), "nvfp4")
    model.save_pretrained(tmp_path)
    assert torch.equal(
        transformers.AutoModel.from_pretrained(tmp_path)(make_prompt())[0], model(make_prompt())[0]
    )


def test_keep_in_fp32_modules_stay_unquantized():
    config = transformers.T5Config(vocab_size=192, d_model=64, d_ff=128, num_layers=1)
    model = bitlane.quantize_model(transformers.T5EncoderModel(config), "nvfp4")
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(block.wi), type(block.wo)) == (bitlane.nn.Linear, torch.nn.Linear)


@pytest.mark.parametrize(
    ("model_type", "is_fused"),
    [("qwen3_moe", True), ("qwen2_moe", True), ("mixtral", True), ("deepseek_v3", False)],
)
def test_softmax_routers_are_fused_and_match_reference(device, model_type, is_fused):
    original = make_random_model(model_type).float().to(device)
    model = bitlane.quantize_model(copy.deepcopy(original), "nvfp4")
    router, reference_router = (m.model.layers[1].mlp.gate for m in (model, original))
    assert ("forward" in vars(router)) == is_fused
    x = torch.randn(50, 128, device=device)
    torch.testing.assert_close(router(x), reference_router(x))
    if is_fused:
        assert len(model(make_prompt(device), output_router_logits=True).router_logits) == 2


def test_hub_kernels_are_opt_in(tmp_path, monkeypatch):
    bitlane.quantize_model(make_random_model("qwen3"), "nvfp4").save_pretrained(
        tmp_path / "quantized"
    )
    make_random_model("qwen3").save_pretrained(tmp_path / "unquantized")
    requests = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: requests.append(use)
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "quantized")
    assert requests == []
    model.set_use_kernels(True)
    load(tmp_path / "quantized", use_kernels=True)
    assert requests == [True, True]
    load(tmp_path / "unquantized")
    assert len(requests) == 3


def test_loading_shows_progress_and_keeps_stock_quantizers(tmp_path):
    bitlane.quantize_model(make_random_model("qwen3"), "fp8_block").save_pretrained(tmp_path)
    program = (
        "import sys, bitlane.transformers as integration, transformers.quantizers.auto as auto\n"
        "integration.from_pretrained(sys.argv[1])\n"
        "print(auto.AUTO_QUANTIZER_MAPPING['fp8'].__module__)"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True
    )
    assert "Loading quantized weights: 100%" in process.stderr
    assert "UNEXPECTED" not in process.stderr
    assert process.stdout.startswith("transformers.")


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("device_map", ["cuda", "auto"])
def test_peak_load_memory_is_model_plus_one_layer(format, device_map, tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 4}
    bitlane.quantize_model(make_random_model("qwen3_moe", **sizes), format).save_pretrained(
        tmp_path
    )
    checkpoint_bytes = sum(tensor.nbytes for tensor in load_tensors(tmp_path).values())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = integration.from_pretrained(tmp_path, device_map=device_map)
    assert {buffer.device.type for buffer in model.buffers()} == {"cuda"}
    assert torch.cuda.max_memory_allocated() - before < checkpoint_bytes * (1 + 1 / 4)
