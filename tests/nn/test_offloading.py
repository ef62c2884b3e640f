"""Tests that accelerate and diffusers can offload quantized weights."""

import copy

import pytest
import torch

import bitlane
from models import make_prompt, make_random_model
from support import assert_same_state

each_format = pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])


def make_model(format, device):
    """Returns a quantized model on the CPU, and its logits on `device`."""
    model = bitlane.quantize_model(make_random_model("qwen2_moe"), format)
    return model, copy.deepcopy(model).to(device)(make_prompt(device)).logits


def find_weight_devices(model):
    return {tensor.device.type for name, tensor in model.named_buffers() if name.endswith("codes")}


@each_format
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("starts_on_device", [False, True])
def test_accelerate_cpu_offload(device, format, offload_buffers, starts_on_device):
    accelerate = pytest.importorskip("accelerate")
    model, expected = make_model(format, device)
    state = model.to(device if starts_on_device else "cpu").state_dict()
    accelerate.cpu_offload(model, torch.device(device), offload_buffers)
    for _ in range(2):
        assert torch.equal(model(make_prompt(device)).logits, expected)
        assert find_weight_devices(model) == {"cpu"}
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_state(model.state_dict(), state)
    assert torch.equal(model.to(device)(make_prompt(device)).logits, expected)


@each_format
def test_accelerate_dispatch_to_disk(device, format, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, expected = make_model(format, device)
    names = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(names, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path)
    assert torch.equal(model(make_prompt(device)).logits, expected)
    assert [find_weight_devices(layer) for layer in model.model.layers] == [{device}, {"cpu"}]


def test_quantize_model_keeps_device_alignment_hooks(device):
    hooks = pytest.importorskip("accelerate.hooks")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook(device))
    bitlane.quantize_model(model, "nvfp4")
    assert isinstance(model[0], bitlane.nn.Linear)
    assert model(torch.zeros(1, 32)).device.type == device


@each_format
@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
@pytest.mark.parametrize("starts_on_device", [False, True])
def test_diffusers_group_offloading(device, format, level, starts_on_device, monkeypatch):
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")
    model, expected = make_model(format, device)
    onloaded_ids, onload = set(), offloading.ModuleGroup.onload_

    def record_onload(group):
        buffers = [*group.buffers, *(t for module in group.modules for t in module.buffers())]
        onloaded_ids.update(map(id, buffers))
        onload(group)

    monkeypatch.setattr(offloading.ModuleGroup, "onload_", record_onload)
    offloading.apply_group_offloading(
        model.to(device if starts_on_device else "cpu").model,
        torch.device(device),
        offload_type=level,
        num_blocks_per_group=1,
        use_stream=device == "cuda" and starts_on_device,
    )
    model.lm_head.to(device)
    for _ in range(2):
        assert torch.equal(model(make_prompt(device)).logits, expected)
        assert find_weight_devices(model) == {"cpu"}
    assert device == "cuda" or onloaded_ids >= set(map(id, model.model.layers.buffers()))


@pytest.mark.gpu
def test_repacked_weight_runs_on_cpu_after_raw_data_move():
    model, expected = make_model("nvfp4", "cpu")
    for tensor in (*model.cuda().parameters(), *model.buffers()):
        tensor.data = tensor.data.cpu()
    assert torch.equal(model(make_prompt()).logits, expected)
