import re
import subprocess
import sys
from pathlib import Path

import pytest

import bitlane
from models import make_random_model

ROOT = Path(__file__).parents[2]


def run_torchrun(world_size, program, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, ROOT / program, *arguments], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("world_size", "device"),
    [(2, "cpu"), (4, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)],
)
def test_expert_parallel_matches_single_process(world_size, device, tmp_path):
    # Top-k selects every expert, so a near tie cannot route the two runs differently.
    model = make_random_model("qwen3_moe", num_experts_per_tok=6)
    bitlane.quantize_model(model, "nvfp4").save_pretrained(tmp_path)
    output = run_torchrun(world_size, "tests/ranks.py", device, tmp_path)
    assert output.count(f"passed on {'nccl' if device == 'cuda' else 'gloo'}") == world_size


def test_expert_parallel_example():
    output = run_torchrun(2, "examples/expert_parallel.py")
    assert sorted(re.findall(r"experts (\d+ to \d+): \[1, 2", output)) == ["0 to 7", "8 to 15"]
