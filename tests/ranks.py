"""The per-rank program of test_distributed.py, which compares sharded and unsharded results."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import bitlane.transformers
from bitlane.distributed import ExpertParallel
from bitlane.nn import Experts
from models import make_prompt
from support import assert_same_state, capture_cuda_graph, raises_error

EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, TOP_K = 10, 128, 256, 3


def check_moe_output(result, unsharded, x, ids, weights):
    """The bound covers three bf16 roundings: the partial sums, their total and the reference."""
    expert_outputs = [
        unsharded(x, ids[..., [j]], weights[..., [j]]).float().abs() for j in range(TOP_K)
    ]
    error = (result.float() - unsharded(x, ids, weights).float()).abs()
    assert result.shape == x.shape
    assert (error <= 3 * 2**-8 * sum(expert_outputs)).all()


def check_layer(format, max_tokens, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    options = {"format": format, "bias": True, "device": device, "dtype": torch.bfloat16}
    float_state = {
        "gate_up_proj": torch.randn(EXPERT_COUNT, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE) / 11,
        "down_proj": torch.randn(EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE) / 16,
        "gate_up_proj_bias": torch.randn(EXPERT_COUNT, 2 * INTERMEDIATE_SIZE),
        "down_proj_bias": torch.randn(EXPERT_COUNT, HIDDEN_SIZE),
    }
    unsharded = Experts(EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, **options).quantize(
        float_state
    )
    sharded = ExpertParallel(
        EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, max_tokens=max_tokens, **options
    )
    sharded.load_state_dict(state := unsharded.state_dict())
    local_state = {key: t for key, t in state.items() if int(key.split(".")[0]) in sharded.share}
    assert_same_state(sharded.state_dict(), local_state)
    assert len(sharded.share) in (EXPERT_COUNT // world_size, -(-EXPERT_COUNT // world_size))

    torch.manual_seed(1 + rank)

    def make_inputs(token_count, id_limit=EXPERT_COUNT + 1):
        x = torch.randn(token_count, HIDDEN_SIZE, device=device).bfloat16()
        ids = torch.randint(-1, id_limit, (token_count, TOP_K), device=device)
        return x, ids, torch.rand(token_count, TOP_K, device=device)

    # Unequal batches, one empty batch, all batches empty, and ranks with no selected expert.
    for inputs in (
        make_inputs(9 + rank),
        make_inputs(7 * (rank != world_size - 1)),
        make_inputs(0),
        make_inputs(5, 2),
    ):
        check_moe_output(sharded(*inputs), unsharded, *inputs)
    x, ids, weights = make_inputs(3)
    for leaf in (x, weights):
        inputs = (t.requires_grad_(t is leaf) if t is not ids else t for t in (x, ids, weights))
        with torch.enable_grad(), raises_error("bitlane's operator moe is not differentiable"):
            sharded(*inputs).sum().backward()
    if max_tokens:
        with raises_error(f"x must have at most max_tokens, {max_tokens}"):
            sharded(*make_inputs(max_tokens + 1))
    if max_tokens and device == "cuda":
        inputs = make_inputs(11)
        graph, result = capture_cuda_graph(lambda: sharded(*inputs))
        for old, new in zip(inputs, make_inputs(11), strict=True):
            old.copy_(new)
        graph.replay()
        check_moe_output(result, unsharded, *inputs)


def check_model(directory, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    unsharded, sharded = (
        bitlane.transformers.from_pretrained(directory, device_map=device, expert_group=group)
        for group in (None, dist.group.WORLD)
    )
    experts = sharded.model.layers[0].mlp.experts
    expert_count = torch.tensor(len(experts.gate_up_codes), device=device)
    dist.all_reduce(expert_count)
    assert expert_count == unsharded.config.num_experts
    tokens = make_prompt(device, 1 + rank, 6 + rank)
    actual, expected = (model(tokens).logits.float() for model in (sharded, unsharded))
    bound = 0.08 * float(expected.square().mean().sqrt())
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)

    # The ranks generate different numbers of tokens.
    assert sharded.generate(tokens, max_new_tokens=2 + rank).shape[1] == 8 + 2 * rank
    if world_size > 1:
        with raises_error("must hold all experts to be saved"):
            sharded.save_pretrained(directory / "part")


if __name__ == "__main__":
    device, directory = sys.argv[1:]
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    with torch.no_grad():
        for format in ("nvfp4", "fp8_block"):
            for max_tokens in (None, 16):
                check_layer(format, max_tokens, device)
        check_model(Path(directory), device)
    print(f"passed on {dist.get_backend()}")
    dist.destroy_process_group()
