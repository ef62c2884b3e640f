"""Expert parallelism on `torch.distributed`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .errors import ArgumentError
from .nn import Experts


class ExpertParallel(Experts):
    """`Experts` sharded across the ranks of `group`: each rank holds a contiguous range of experts.

    Each rank passes its own tokens, possibly none, and receives their outputs. `forward` is a
    collective: every rank must call it. A token is sent once to each rank that holds one of its
    experts, and each of those ranks returns one partial sum.

    Args:
        group: the process group. Defaults to all ranks.
        max_tokens: the maximum token count of any rank in one call. If given, every rank sends that
            many rows to every rank. No count is copied to the host, so the call never synchronizes
            and a CUDA graph can capture it.
    """

    def __init__(
        self,
        num_experts: int,
        *sizes: int,
        group: dist.ProcessGroup | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        if num_experts < world_size:
            raise ArgumentError(
                f"num_experts must be at least the {world_size} ranks, got {num_experts}"
            )
        if max_tokens is not None and max_tokens < 1:
            raise ArgumentError(f"max_tokens must be positive or None, got {max_tokens}")
        expert_begin, expert_end = (-(-r * num_experts // world_size) for r in (rank, rank + 1))
        super().__init__(num_experts, *sizes, share=range(expert_begin, expert_end), **options)
        self.group, self.ranks, self.max_tokens = group, world_size, max_tokens

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:  # type: ignore[override]
        self._check_inputs(x, topk_ids, topk_weights)
        rows = x.reshape(-1, self.hidden_size)
        # A token's expert ids and routing weights (bit-cast to int32) are sent in one message.
        ids = topk_ids.clamp(-1, self.num_experts).int()
        routing = torch.stack([ids, topk_weights.float().view(torch.int32)], -2)
        routing = routing.view(len(rows), 2, ids.shape[-1])
        dispatch = self._dispatch_routed if self.max_tokens is None else self._dispatch_padded
        out = dispatch(rows, routing).sum(0, dtype=torch.float32).to(x.dtype)
        if torch.is_grad_enabled():  # Autograd does not track the all-to-all.
            torch.ops.bitlane.record_writes([out], [x, topk_weights], "moe")
        return out.view(x.shape)

    def _check_inputs(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if not isinstance(x, Tensor) or x.shape[-1:] != (self.hidden_size,):
            raise ArgumentError(
                f"x must be a Tensor whose last dimension is {self.hidden_size}, got {x.shape}"
            )
        if ids.is_floating_point() or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
            raise ArgumentError(
                f"topk_ids must be integers, and like topk_weights have a row for each of x "
                f"{tuple(x.shape)}, got {ids.dtype} {tuple(ids.shape)} and {tuple(weights.shape)}"
            )
        if self.max_tokens is not None and x.shape[:-1].numel() > self.max_tokens:
            raise ArgumentError(
                f"x must have at most max_tokens, {self.max_tokens}, got the shape {tuple(x.shape)}"
            )

    def _dispatch_routed(self, rows: Tensor, routing: Tensor) -> Tensor:
        """Sends each token to the ranks that hold its experts. Returns each rank's partial sums,
        `(ranks, tokens, H)`."""
        expert_ranks = routing[:, 0] * self.ranks // self.num_experts
        send_mask = (
            expert_ranks == torch.arange(self.ranks, device=rows.device)[:, None, None]
        ).any(-1)
        counts = send_mask.sum(1)
        send_counts, receive_counts = torch.stack([counts, self._exchange_rows(counts)]).tolist()
        rank_indices, token_indices = send_mask.nonzero_static(size=sum(send_counts)).unbind(1)
        partial_sums = rows.new_zeros(self.ranks, *rows.shape)
        partial_sums[rank_indices, token_indices] = self._run_experts(
            rows[token_indices], routing[token_indices], send_counts, receive_counts
        )
        return partial_sums

    def _dispatch_padded(self, rows: Tensor, routing: Tensor) -> Tensor:
        """Sends all tokens to every rank, padded to `max_tokens` with expert id -1. Returns each
        rank's partial sums, `(ranks, tokens, H)`."""
        assert self.max_tokens is not None
        padding_rows = self.max_tokens - len(rows)
        partial_sums = self._run_experts(
            F.pad(rows, (0, 0, 0, padding_rows)).repeat(self.ranks, 1),
            F.pad(routing, (0, 0, 0, 0, 0, padding_rows), value=-1).repeat(self.ranks, 1, 1),
        )
        return partial_sums.view(self.ranks, self.max_tokens, -1)[:, : len(rows)]

    def _run_experts(
        self,
        rows: Tensor,
        routing: Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> Tensor:
        ids, weights = self._exchange_rows(routing, send_counts, receive_counts).unbind(1)
        rows = self._exchange_rows(rows, send_counts, receive_counts)
        partial_sums = super().forward(rows, ids, weights.view(torch.float32))
        return self._exchange_rows(partial_sums, receive_counts, send_counts)

    def _exchange_rows(
        self,
        rows: Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> Tensor:
        """Exchanges `rows` between ranks. `send_counts` and `receive_counts` hold the row count for
        each rank. If they are None, the rows are split evenly."""
        result = rows.new_empty(
            len(rows) if receive_counts is None else sum(receive_counts), *rows.shape[1:]
        )
        dist.all_to_all_single(result, rows.detach(), receive_counts, send_counts, self.group)
        return result


def get_experts_factory(group: dist.ProcessGroup | None) -> Callable[..., Experts]:
    """Returns the constructor of a model's experts modules, which hold all experts if `group` is
    None, and otherwise this rank's shard."""
    return Experts if group is None else partial(ExpertParallel, group=group)
