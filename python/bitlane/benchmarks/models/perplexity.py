"""`bitlane perplexity`: the effect of quantization on a pretrained model's perplexity."""

import copy
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...quantization._module_matching import is_experts_module
from ...quantization.quantize_model import quantize_model
from ...testing.case import WorkflowError, choose_device
from .. import report

WINDOW_LENGTH = 1024


def compute_perplexity(model: Any, windows: Tensor) -> float:
    """Returns the perplexity of all tokens but the first of each row of `windows`."""
    with torch.no_grad():
        losses = [model(row, labels=row, use_cache=False).loss for row in windows.split(1)]
    return math.exp(torch.stack(losses).double().mean())


def quantize_with_compressed_tensors(model: Any) -> Any:
    """Fake-quantizes each linear layer except the LM head with the round-to-nearest NVFP4 of
    compressed-tensors."""
    quantization = importlib.import_module("compressed_tensors.quantization")
    utilities = importlib.import_module("compressed_tensors.quantization.utils")
    settings = quantization.preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer is not model.get_output_embeddings():
            weight = layer.weight.data
            global_scale = utilities.generate_gparam(*weight.float().aminmax())
            extremes = weight.unflatten(1, (-1, settings.group_size)).aminmax(dim=-1)
            scales = utilities.calculate_qparams(*extremes, settings, global_scale)
            rounded = quantization.fake_quantize(
                weight, *scales, settings, global_scale=global_scale
            )
            weight.copy_(rounded)
    return model


def _load_windows(pretrained_model_name_or_path: str, text_path: Path, max_tokens: int) -> Tensor:
    if max_tokens < WINDOW_LENGTH:
        raise WorkflowError(f"--tokens must be at least {WINDOW_LENGTH}, got {max_tokens}")
    try:
        text = text_path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise WorkflowError(f"the text must be a UTF-8 file, got '{text_path}': {error}") from None
    ids = AutoTokenizer.from_pretrained(pretrained_model_name_or_path)(
        text, verbose=False
    ).input_ids[:max_tokens]
    if len(ids) < WINDOW_LENGTH:
        raise WorkflowError(f"the text must have at least {WINDOW_LENGTH} tokens, got {len(ids)}")
    return torch.tensor(ids[: len(ids) // WINDOW_LENGTH * WINDOW_LENGTH]).view(-1, WINDOW_LENGTH)


def run(pretrained_model_name_or_path: str, text_path: Path, max_tokens: int) -> None:
    device = choose_device("grouped_gemm", "packed_gemm", "moe")
    try:
        windows = _load_windows(pretrained_model_name_or_path, text_path, max_tokens).to(device)
        model = AutoModelForCausalLM.from_pretrained(
            pretrained_model_name_or_path, dtype=torch.bfloat16
        )
    except (OSError, ValueError) as error:
        raise WorkflowError(
            f"cannot load the model {pretrained_model_name_or_path!r}: {error}"
        ) from None
    position_count = getattr(
        model.config.get_text_config(), "max_position_embeddings", WINDOW_LENGTH
    )
    if position_count < WINDOW_LENGTH:
        raise WorkflowError(
            f"the model must have at least {WINDOW_LENGTH} positions, got {position_count}"
        )
    baselines: dict[str, Callable[[Any], Any]] = {"bf16": lambda model: model}
    baselines |= {
        f: partial(quantize_model, format=f, device=device) for f in ("fp8_block", "nvfp4")
    }
    is_dense = not any(map(is_experts_module, model.modules()))
    if is_dense and importlib.util.find_spec("compressed_tensors"):
        baselines["nvfp4 by compressed-tensors"] = quantize_with_compressed_tensors
    perplexities = dict.fromkeys(baselines, math.nan)
    # bf16 is last, so that a model that cannot be quantized fails before any measurement.
    for name, convert in sorted(baselines.items(), key=lambda item: item[0] == "bf16"):
        print(f"Measuring {name}", flush=True)
        perplexities[name] = compute_perplexity(convert(copy.deepcopy(model)).to(device), windows)
    rows = [["Weights", "Perplexity", "Against bf16"]]
    rows += [
        [name, f"{v:.3f}", f"{v / perplexities['bf16'] - 1:+.1%}"]
        for name, v in perplexities.items()
    ]
    print(
        f"\n{pretrained_model_name_or_path}, on {len(windows)} windows of {WINDOW_LENGTH} tokens\n"
    )
    print("\n".join(report.format_markdown_table(rows)))
