"""Compares ModelOpt and compressed-tensors checkpoints with each library's dequantization."""

import copy
import logging

import pytest
import torch

import bitlane
from models import (
    assert_matches_reference,
    compute_logits,
    edit_json,
    edit_tensors,
    load_reference_model,
    load_tensors,
    make_prompt,
    make_random_model,
    transformers,
)
from support import assert_same_state

integration = pytest.importorskip("bitlane.transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def stub_torch_jit_script(monkeypatch):
    """ModelOpt 0.49 decorates with `torch.jit.script`, which PyTorch 2.16 lacks."""
    if not hasattr(torch.jit, "script"):
        monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)


def export_with_modelopt(
    model_type, directory, recipe="NVFP4_DEFAULT_CFG", before_export=lambda model: None, **options
):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = make_random_model(model_type)
    model.config.architectures = [type(model).__name__]
    config_dict = (
        copy.deepcopy(getattr(quantization, recipe)) if isinstance(recipe, str) else recipe
    )
    # ModelOpt's fake quantizer needs a GPU, so only calibration runs.
    quantization.quantize(
        model, config_dict, lambda model: model(make_prompt(batch_size=4, length=32))
    )
    before_export(model)
    export_hf_checkpoint(model, export_dir=directory, **options)
    return directory


def dequantize_with_modelopt(_, layer):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes = layer["weight"]
    packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
    scales = {"scale": layer["weight_scale"], "double_scale": layer["weight_scale_2"]}
    return packed.dequantize(**scales, block_sizes={-1: 16})


def check_outputs_and_round_trip(model, directory, reference_model, tmp_path):
    assert_matches_reference(model, reference_model)
    model.save_pretrained(tmp_path / "resaved")
    assert_same_state(load_tensors(tmp_path / "resaved"), load_tensors(directory))


def load_model(directory, device):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, device_map=device)


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "qwen3_moe", "mixtral"])
def test_modelopt_checkpoint_loads_with_auto_model(device, model_type, tmp_path):
    directory = export_with_modelopt(model_type, tmp_path / "exported", max_shard_size="100KB")
    assert len(list(directory.glob("*.safetensors"))) > 1
    model = load_model(directory, device)
    assert all(t.dim() == 1 or len(t) <= 8 for t in model.model.layers.parameters())
    check_outputs_and_round_trip(
        model, directory, load_reference_model(directory, dequantize_with_modelopt), tmp_path
    )


@pytest.mark.parametrize("recipe", ["NVFP4_MLP_ONLY_CFG", "W4A16_NVFP4_CFG"])
def test_modelopt_non_default_recipes(device, recipe, tmp_path):
    directory = export_with_modelopt("qwen3", tmp_path / "exported", recipe)
    model = load_model(directory, device)
    is_excluded = type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    assert is_excluded == ("MLP" in recipe)
    check_outputs_and_round_trip(
        model, directory, load_reference_model(directory, dequantize_with_modelopt), tmp_path
    )


def test_awq_scales_are_applied(device, tmp_path):
    def add_scales(model):
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                layer.input_quantizer._enable_pre_quant_scale = True
                layer.input_quantizer.pre_quant_scale = torch.linspace(
                    0.5, 2, layer.in_features
                ).bfloat16()

    directory = export_with_modelopt("qwen3", tmp_path / "exported", before_export=add_scales)
    assert "model.layers.0.self_attn.o_proj.pre_quant_scale" in load_tensors(directory)
    check_outputs_and_round_trip(
        load_model(directory, device),
        directory,
        load_reference_model(directory, dequantize_with_modelopt),
        tmp_path,
    )


def test_scheme_loads_from_hf_quant_config(tmp_path):
    directory = export_with_modelopt("qwen3", tmp_path)
    expected = compute_logits(load_model(directory, "cpu"))
    edit_json(directory / "config.json", lambda config_dict: config_dict.pop("quantization_config"))
    assert torch.equal(compute_logits(load_model(directory, "cpu")), expected)


def test_kv_cache_scales_are_accepted_and_logged(tmp_path, caplog, monkeypatch):
    directory = export_with_modelopt("qwen3", tmp_path / "exported")
    reference_model, key = (
        load_reference_model(directory, dequantize_with_modelopt),
        "model.layers.1.self_attn.k_proj.k_scale",
    )
    edit_tensors(directory, lambda tensors: tensors.update({key: torch.tensor(0.3)}))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    check_outputs_and_round_trip(load_model(directory, "cpu"), directory, reference_model, tmp_path)
    assert f"{key}. They are not used: the cache stays" in caplog.text


def export_with_compressed_tensors(model_type, preset, directory):
    """Writes a checkpoint to `directory`, and returns the model as the library dequantizes it.

    Gate and up get different global scales.
    """
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = make_random_model(model_type)
    if model_type == "qwen3_moe":
        unstack_experts(model)
    ignore = ["lm_head", "model.layers.1.self_attn.k_proj"]
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weight, weight_args, global_scale = (
            layer.weight.float(),
            layer.quantization_scheme.weights,
            None,
        )
        if preset == "FP8_BLOCK":
            blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2)
            blocks = blocks.flatten(2)
        else:
            blocks, global_scale = weight.unflatten(1, (-1, 16)), generate_gparam(*weight.aminmax())
            layer.weight_global_scale.data.copy_(global_scale)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(300)
        layer.weight_scale.data.copy_(
            calculate_qparams(*blocks.aminmax(dim=-1), weight_args, global_scale)[0]
        )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    for name, scales in model.named_parameters():
        if preset == "FP8_BLOCK" and name.endswith("weight_scale"):
            scales.data = scales.float()  # The decompressed weights inherit this dtype.
    compressor.decompress_model(model)
    return load_reference_model(directory, lambda path, _: model.get_submodule(path).weight.data)


def unstack_experts(model):
    """Splits stacked experts into `Linear` layers, as compressed-tensors quantizes only those."""
    for layer in model.model.layers:
        stacked, experts = layer.mlp.experts, torch.nn.ModuleList()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            experts.append(expert := torch.nn.Module())
            for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                linear = torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype)
                linear.weight.data.copy_(weight)
                expert.add_module(f"{name}_proj", linear)
        layer.mlp.experts = experts


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "FP8_BLOCK"])
def test_compressed_tensors(device, model_type, preset, tmp_path):
    reference_model = export_with_compressed_tensors(model_type, preset, tmp_path / "exported")
    model = integration.from_pretrained(tmp_path / "exported", device_map=device)
    assert type(model.model.layers[1].self_attn.k_proj) is torch.nn.Linear
    check_outputs_and_round_trip(model, tmp_path / "exported", reference_model, tmp_path)


@pytest.mark.parametrize(
    ("format", "compressed_tensors"), [("nvfp4", True), ("fp8_block", True), ("fp8_block", False)]
)
def test_stock_transformers_loads_bitlane_checkpoint(format, compressed_tensors, tmp_path):
    """transformers dequantizes the weights to 16 bits."""
    if compressed_tensors:
        pytest.importorskip("compressed_tensors")
    elif torch.cuda.is_available():
        pytest.skip("with a GPU, transformers would download its kernels")
    model = make_random_model("qwen3")
    bitlane.quantize_model(model, format, compressed_tensors=compressed_tensors)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, "cpu")
    assert not any(isinstance(module, bitlane.nn.PackedModule) for module in loaded.modules())
    assert_matches_reference(model, loaded)
