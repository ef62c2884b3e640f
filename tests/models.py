"""Small random transformers models, and helpers that read and edit their checkpoints."""

import copy
import json
import re
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import bitlane
from bitlane.testing import model_reference, producer_reference, reference

transformers = pytest.importorskip("transformers")

BASE_CONFIG = {
    "vocab_size": 192,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.06,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
MOE_CONFIG = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
MODEL_OVERRIDES = {
    "qwen3": {"head_dim": 64},
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "gemma3_text": {"head_dim": 64},
    "phi3": {},
    "qwen3_moe": MOE_CONFIG | {"head_dim": 64, "num_experts": 6, "norm_topk_prob": True},
    "qwen2_moe": MOE_CONFIG | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64},
    "deepseek_v3": MOE_CONFIG
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    | {"v_head_dim": 32, "num_key_value_heads": 4},
}


def make_random_model(model_type, **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **BASE_CONFIG | MODEL_OVERRIDES[model_type] | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # Checkpoints store it in fp32.
            buffer.data = buffer.float()
    return model.eval().requires_grad_(False)


def save_checkpoint(model, format, compressed_tensors, directory):
    """Quantizes and saves `model`, even in a third-party layout that bitlane only reads."""
    bitlane.quantize_model(model, format, compressed_tensors=compressed_tensors)
    with patch("bitlane.transformers._saving._check_other_readers"):
        model.save_pretrained(directory)


def make_prompt(device="cpu", batch_size=2, length=12):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(
        1, BASE_CONFIG["vocab_size"], (batch_size, length), generator=generator
    ).to(device)


def compute_logits(model):
    with torch.no_grad():
        return model(make_prompt(model.device)).logits.float().cpu()


def load_tensors(directory):
    files = sorted(directory.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def edit_tensors(directory, mutate):
    tensors = {key: tensor.clone() for key, tensor in load_tensors(directory).items()}
    mutate(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def edit_json(file, mutate):
    config_dict = json.loads(file.read_text())
    mutate(config_dict)
    file.write_text(json.dumps(config_dict))


def decode_weight(_, layer):
    """Dequantizes the weight of `layer`, a dict of checkpoint tensors, as its layout defines."""
    codes = layer.get("weight_packed", layer.get("weight"))
    if codes.dtype is torch.float8_e4m3fn:
        scales = layer.get("weight_scale_inv", layer.get("weight_scale")).float()
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return codes.float() * scales[: len(codes), : codes.shape[1]]
    grid = torch.tensor(producer_reference.FP4_CODE_VALUES["nvfp4"])
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
    values = torch.cat([grid, -grid])[nibbles]
    values *= layer["weight_scale"].float().repeat_interleave(16, 1)
    if "weight_packed" in layer:
        return values / layer["weight_global_scale"]
    return values * layer["weight_scale_2"]


def dequantize_state(tensors, decode_weight=decode_weight):
    """Returns the checkpoint `tensors` with each quantized weight dequantized to fp32."""
    tensors = dict(tensors)
    for key in [key for key in tensors if re.search(r"\.weight_scale(_inv)?$", key)]:
        prefix = key.rpartition(".")[0] + "."
        layer_keys = [
            name for name in tensors if name.startswith(prefix) and name != prefix + "bias"
        ]
        layer = {name.removeprefix(prefix): tensors.pop(name) for name in layer_keys}
        tensors[prefix + "weight"] = decode_weight(prefix[:-1], layer).float() * layer.get(
            "pre_quant_scale", 1
        )
    return tensors


def load_reference_model(directory, decode_weight=decode_weight):
    """Loads the checkpoint in `directory` as an fp32 model that runs without bitlane."""
    config_dict = json.loads((directory / "config.json").read_text())
    config_dict.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**config_dict)
    tensors = dequantize_state(load_tensors(directory), decode_weight)
    if config.model_type == "gpt_oss":
        stack_gpt_oss_experts(tensors, config)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    reference_model, loading_info = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    return reference_model


def stack_gpt_oss_experts(tensors, config):
    """Stacks the experts in `tensors` for GPT-OSS: transposed, with gate and up interleaved."""
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}.mlp.experts."
        for parameter_name, suffix in (("weight", ""), ("bias", "_bias")):
            experts = range(config.num_local_experts)
            gate, up, down = (
                torch.stack(
                    [tensors.pop(f"{prefix}{e}.{name}_proj.{parameter_name}").t() for e in experts]
                )
                for name in ("gate", "up", "down")
            )
            tensors[f"{prefix}gate_up_proj{suffix}"] = torch.stack([gate, up], -1).flatten(-2)
            tensors[f"{prefix}down_proj{suffix}"] = down


def assert_matches_reference(model, reference_model):
    """Compares `model` with `reference_model` per module, on the same inputs, and then per logit.

    `reference_model` uses the routing of `model`, because either expert is correct when two router
    logits nearly tie.

    A module's output differs by bf16 rounding and, in FP8, by the few intermediate codes that round
    in the other direction. A bf16 `reference_model` also rounds that intermediate, so more codes
    differ. Up to 16 operations round to bf16 before the logits, and the maximum of thousands of
    errors is four times their mean.
    """
    reference_model, hooks, routing_results = copy.deepcopy(reference_model), [], []

    def check_routing(_, arguments):
        _, reference_ids, reference_weights = arguments
        ids, weights = (tensor.cpu() for tensor in routing_results.pop(0))
        sorted_ids, sorted_reference_ids = (i.sort(-1) for i in (ids, reference_ids))
        is_same_routing = (sorted_ids.values == sorted_reference_ids.values).all(-1)
        assert is_same_routing.float().mean() > 0.7
        difference = weights.gather(-1, sorted_ids.indices) - reference_weights.gather(
            -1, sorted_reference_ids.indices
        )
        assert difference[is_same_routing].abs().max() < 0.08

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            hooks.append(
                module.register_forward_pre_hook(lambda _, a: routing_results.append(a[1:]))
            )
            reference_model.get_submodule(name).register_forward_pre_hook(check_routing)
    comparison = model_reference.compare_modules(model, reference_model, compute_logits)
    for hook in hooks:
        hook.remove()
    assert comparison.output_errors
    assert max(comparison.input_errors.values()) < 0.02
    bound = 0.01 if reference_model.dtype is torch.float32 else 0.03
    assert all(error < bound for error in comparison.output_errors.values()), (
        comparison.output_errors
    )
    actual, expected = comparison.result, comparison.expected.double()
    reference.require_within(actual, expected, 0.08 * expected.square().mean().sqrt(), "logits")
    assert reference.compute_relative_error(actual, expected) < 0.02
