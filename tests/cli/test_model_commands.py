import json
import re
from pathlib import Path

import pytest
import torch

from bitlane import cli, variants

transformers = pytest.importorskip("transformers")

PRETRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_FILE = str(Path(__file__).parents[2] / "LICENSE")


@pytest.mark.skipif(not variants.obstacle("moe"), reason="with a GPU it takes minutes")
def test_bench_models_verifies_and_reports(tmp_path):
    assert cli.main(["bench-models", "--out", str(tmp_path)]) == 0
    measurements = json.loads((tmp_path / "models.json").read_text())["figures"]
    assert [f["weights"] for f in measurements] == ["bf16", "tuned bf16", "fp8_block", "nvfp4"]
    assert all(f["milliseconds"] > 0 and f["relative_error"] < 0.05 for f in measurements)
    assert measurements[-1]["memory_share"] < 0.3
    assert (tmp_path / "models.png").stat().st_size


def test_perplexity_matches_compressed_tensors(capsys):
    pytest.importorskip("compressed_tensors")
    try:
        transformers.AutoConfig.from_pretrained(PRETRAINED_MODEL)
    except OSError:
        pytest.skip(f"needs to download {PRETRAINED_MODEL}")
    assert cli.main(["perplexity", PRETRAINED_MODEL, TEXT_FILE, "--tokens", "1024"]) == 0
    rows = re.findall(r"^\| (\S.*?) +\| +([\d.]+) \|", capsys.readouterr().out, re.MULTILINE)
    values = {name: float(value) for name, value in rows}
    assert values["bf16"] < values["nvfp4"] < 1.01 * values["nvfp4 by compressed-tensors"]
    assert values["fp8_block"] < values["nvfp4"]


@pytest.mark.parametrize(
    ("model_type", "position_count", "message"),
    [
        ("gpt2", 1024, "model must hold a torch.nn.Linear"),
        ("opt", 512, "the model must have at least 1024 positions, got 512"),
    ],
)
def test_perplexity_rejects_unsupported_model(
    model_type, position_count, message, tmp_path, monkeypatch, capsys
):
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, max_position_embeddings=position_count, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    windows = torch.zeros(1, 1024, dtype=torch.int64)
    monkeypatch.setattr("bitlane.benchmarks.models.perplexity._load_windows", lambda *_: windows)
    assert cli.main(["perplexity", str(tmp_path), TEXT_FILE]) == 1
    assert f"bitlane perplexity: {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench-models", "--case", "Llama"], "--case must be part of one of these, got 'Llama'"),
        (["perplexity", ".", "absent.txt"], "the text must be a UTF-8 file, got 'absent.txt'"),
        (["perplexity", ".", TEXT_FILE, "--tokens", "5"], "--tokens must be at least 1024, got 5"),
        (["perplexity", ".", TEXT_FILE], "cannot load the model '.'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, capsys):
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err
