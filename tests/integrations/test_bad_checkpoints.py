"""A corrupt or unsupported checkpoint raises an error that names the tensor or the setting."""

import math
import shutil

import pytest
import torch

from models import edit_json, edit_tensors, make_random_model, save_checkpoint, transformers
from support import FP8, raises_error

integration = pytest.importorskip("bitlane.transformers")

LAYOUTS = {
    "modelopt": ("nvfp4", False),
    "fp8": ("fp8_block", False),
    "compressed": ("nvfp4", True),
}
SCALES = [
    ("modelopt", "weight_scale"),
    ("modelopt", "weight_scale_2"),
    ("fp8", "weight_scale_inv"),
    ("compressed", "weight_scale"),
    ("compressed", "weight_global_scale"),
]
QUERY_PREFIX, EXPERT_PREFIX = (
    "model.layers.0.self_attn.q_proj.",
    "model.layers.1.mlp.experts.4.up_proj.",
)


@pytest.fixture(scope="module")
def checkpoint_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for name, (format, compressed) in LAYOUTS.items():
        save_checkpoint(make_random_model("qwen3_moe"), format, compressed, root / name)
    return root


@pytest.fixture
def copy_checkpoint(checkpoint_root, tmp_path):
    return lambda name: shutil.copytree(checkpoint_root / name, tmp_path / name)


def replace_last_element(tensor, value):
    values = tensor.float()
    values.view(-1)[-1] = value
    return values.to(tensor.dtype)


CORRUPTIONS = {
    "is missing": None,
    "must have (the shape|one element)": lambda t: torch.cat([t.flatten()] * 2),
    "must have the dtype": lambda t: t.float().int(),
    "must be finite.* got nan": lambda t: replace_last_element(t, math.nan),
    "must be finite.* got -1": lambda t: replace_last_element(t, -1),
}


@pytest.mark.parametrize("error_pattern", CORRUPTIONS)
@pytest.mark.parametrize("layer", [QUERY_PREFIX, EXPERT_PREFIX], ids=["dense", "expert"])
@pytest.mark.parametrize(("layout", "name"), SCALES)
def test_invalid_scale_is_rejected(copy_checkpoint, layout, name, layer, error_pattern):
    def corrupt_scale(tensors):
        scale = tensors.pop(layer + name)
        if CORRUPTIONS[error_pattern]:
            tensors[layer + name] = CORRUPTIONS[error_pattern](scale)

    edit_tensors(directory := copy_checkpoint(layout), corrupt_scale)
    with pytest.raises(RuntimeError, match=f"{layer}{name} {error_pattern}"):
        integration.from_pretrained(directory)


@pytest.mark.parametrize(
    "key",
    [
        QUERY_PREFIX + "weight",
        EXPERT_PREFIX + "weight",
        "model.layers.0.mlp.gate.weight",
        "model.layers.1.self_attn.k_norm.weight",
        "model.embed_tokens.weight",
        "lm_head.weight",
    ],
)
@pytest.mark.parametrize("layout", ["modelopt", "fp8"])
def test_missing_tensor_is_rejected(copy_checkpoint, layout, key):
    edit_tensors(directory := copy_checkpoint(layout), lambda tensors: tensors.pop(key))
    with raises_error(f"{key} is missing"):
        integration.from_pretrained(directory)


@pytest.mark.parametrize("layer", [QUERY_PREFIX, "model.layers.1.mlp.experts."])
def test_missing_layer_is_rejected(copy_checkpoint, layer):
    def remove_layer(tensors):
        for key in [key for key in tensors if key.startswith(layer)]:
            del tensors[key]

    edit_tensors(directory := copy_checkpoint("modelopt"), remove_layer)
    with pytest.raises(RuntimeError, match=rf"{layer}\w+ is missing"):
        integration.from_pretrained(directory)


@pytest.mark.parametrize("layer", ["0.gate_proj", "0.down_proj", "5.down_proj"])
def test_error_names_missing_expert_layer(copy_checkpoint, layer):
    prefix = f"model.layers.0.mlp.experts.{layer}."

    def remove_layer(tensors):
        for key in [key for key in tensors if key.startswith(prefix)]:
            del tensors[key]

    edit_tensors(directory := copy_checkpoint("modelopt"), remove_layer)
    with raises_error(f"{prefix}weight is missing"):
        integration.from_pretrained(directory)


@pytest.mark.parametrize(
    ("key", "tensor", "rule"),
    [
        (QUERY_PREFIX + "weight_zero_point", torch.zeros(1), "must be absent"),
        (QUERY_PREFIX + "bias", torch.zeros(256), "must be absent"),
        (
            QUERY_PREFIX + "weight",
            torch.zeros(256, 128).bfloat16(),
            "must have the dtype torch.uint8",
        ),
        (QUERY_PREFIX + "weight", torch.zeros(256, 32).byte(), "must have the shape (256, 64)"),
        ("model.embed_tokens.weight", torch.zeros(192, 128).to(FP8), "must not be quantized"),
    ],
)
def test_unexpected_tensor_is_rejected(copy_checkpoint, key, tensor, rule):
    edit_tensors(
        directory := copy_checkpoint("modelopt"), lambda tensors: tensors.update({key: tensor})
    )
    with raises_error(f"{key} {rule}"):
        integration.from_pretrained(directory)


def test_unquantized_tensor_with_wrong_shape_is_rejected(copy_checkpoint):
    key = "model.norm.weight"
    edit_tensors(
        directory := copy_checkpoint("modelopt"),
        lambda tensors: tensors.update({key: torch.ones(1)}),
    )
    with pytest.raises(RuntimeError, match=f"{key} must have the shape|mismatched"):
        integration.from_pretrained(directory)


@pytest.mark.parametrize(
    ("end_offset", "message"),
    [(-1, "from the tensor model."), (40000, "from the tensor "), (100, "header"), (0, "header")],
)
def test_truncated_file_is_rejected(copy_checkpoint, end_offset, message):
    file = copy_checkpoint("modelopt") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:end_offset])
    with pytest.raises(RuntimeError, match=f"model.safetensors is truncated.*{message}"):
        transformers.AutoModelForCausalLM.from_pretrained(file.parent)


@pytest.mark.parametrize(
    ("layout", "setting", "value"),
    [
        ("modelopt", "quant_algo", "FP8"),
        ("modelopt", "quant_algo", "MIXED_PRECISION"),
        ("modelopt", "group_size", 32),
        ("modelopt", "quant_method", "awq"),
        ("fp8", "weight_block_size", None),
        ("fp8", "weight_block_size", [64, 64]),
        ("fp8", "activation_scheme", "static"),
        ("compressed", "format", "pack-quantized"),
        ("compressed", "transform_config", {"config_groups": {"u": {}}}),
        ("compressed", "config_groups.group_0.weights.group_size", 32),
    ],
)
def test_unsupported_scheme_is_rejected(copy_checkpoint, layout, setting, value):
    def set_config_value(config_dict):
        *path, key = f"quantization_config.{setting}".split(".")
        for name in path:
            config_dict = config_dict[name]
        config_dict[key] = value

    edit_json((directory := copy_checkpoint(layout)) / "config.json", set_config_value)
    with raises_error(f"quantization_config.{setting} must be ") as error:
        integration.from_pretrained(directory)
    assert str(error.value).endswith(f"got {value!r}")


@pytest.mark.parametrize("layout", ["modelopt", "fp8"])
def test_missing_quantization_config_is_rejected(copy_checkpoint, layout):
    edit_json(
        (directory := copy_checkpoint(layout)) / "config.json",
        lambda s: s.pop("quantization_config"),
    )
    (directory / "hf_quant_config.json").unlink(missing_ok=True)
    with raises_error("must have a config.json with a quantization_config"):
        integration.from_pretrained(directory)


def test_offloading_device_map_is_rejected(checkpoint_root, tmp_path):
    with raises_error("device_map must not offload a quantized model, got ['cpu', 'disk']"):
        integration.from_pretrained(
            checkpoint_root / "fp8",
            device_map={"model": "cpu", "lm_head": "disk"},
            offload_folder=tmp_path,
        )
