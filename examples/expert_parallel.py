"""A mixture-of-experts model with experts sharded across the ranks. Each rank has its own prompt.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py [CHECKPOINT]

Without a quantized CHECKPOINT, it uses a small random model. It uses NCCL if there is a GPU for
each rank, and otherwise gloo on the CPU.
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import bitlane.transformers


def choose_device() -> torch.device:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if not has_gpus or bitlane.variants.obstacle("moe"):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def make_random_model(device: torch.device) -> Any:
    torch.manual_seed(0)  # Every rank must create the same weights.
    sizes = {"vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 4}
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=2, **sizes, **experts)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return bitlane.quantize_model(model, "nvfp4", device=device, expert_group=dist.group.WORLD)


def main() -> None:
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if len(sys.argv) > 1:
        model = bitlane.transformers.from_pretrained(
            sys.argv[1], device_map=device, expert_group=dist.group.WORLD
        )
    else:
        model = make_random_model(device)

    rank = dist.get_rank()
    prompt = torch.arange(1, 5 + rank, device=device)[None]
    tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    shard = next(m.share for m in model.modules() if isinstance(m, bitlane.nn.Experts))
    print(f"Rank {rank} on {device} has the experts {shard[0]} to {shard[-1]}: {tokens}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
