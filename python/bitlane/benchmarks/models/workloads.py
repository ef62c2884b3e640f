"""The timed workloads. They use a static cache and transformers' own compile settings.

A run with `is_short_run` compiles the same code as a full run.
"""

import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, LogitsProcessor, StaticCache

_SHORT_RUN_STEPS = 12


@dataclass(frozen=True)
class RunResult:
    tokens: Tensor  # All input tokens
    logits: Tensor  # The logits at the last position
    milliseconds: float


class _Timer:
    """Records timestamps in a device's stream of work, without synchronizing."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._timestamps: list[Any] = []

    def record_timestamp(self) -> None:
        self._timestamps.append(
            torch.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        )
        if self._on_gpu:
            self._timestamps[-1].record()

    def get_mean_interval(self) -> float:
        """Returns the mean interval in milliseconds. Skips the first quarter of the timestamps,
        which covers warm-up and CUDA graph capture."""
        first, *_, last = timestamps = self._timestamps[len(self._timestamps) // 4 :]
        if self._on_gpu:
            last.synchronize()
        total = first.elapsed_time(last) if self._on_gpu else 1e3 * (last - first)
        return float(total / (len(timestamps) - 1))


def _make_cache_kwargs(model: Any, cache: Any) -> dict[str, Any]:
    """Returns `cache` as a keyword argument, whose name depends on the transformers version."""
    names = inspect.signature(model.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": cache}


def _make_prompt(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator).to(model.device)


@dataclass(frozen=True)
class Decode:
    """One step of greedy `generate`, including all its host overhead."""

    batch: int
    cache_length: int = 1024
    steps: int = 128

    def __str__(self) -> str:
        return f"decode, batch {self.batch}"

    def run(self, model: Any, compiled: bool, is_short_run: bool = False) -> RunResult:
        timer, latest = _Timer(model.device), list[Tensor]()

        class TimestampRecorder(LogitsProcessor):
            def __call__(self, input_ids: Any, scores: Any) -> Any:
                timer.record_timestamp()
                latest[:] = input_ids, scores
                return scores

        steps = self.steps if compiled and not is_short_run else _SHORT_RUN_STEPS
        prompt = _make_prompt(
            model, self.batch, steps if is_short_run else self.cache_length - steps
        )
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            **_make_cache_kwargs(model, StaticCache(model.config, self.cache_length)),
            max_new_tokens=steps,
            logits_processor=[TimestampRecorder()],
            disable_compile=not compiled,
        )
        return RunResult(latest[0], latest[1], timer.get_mean_interval())


@dataclass(frozen=True)
class Prefill:
    """The prefill of one prompt into an empty cache, with logits for its last token."""

    tokens: int
    repeats: int = 12

    def __str__(self) -> str:
        return f"prefill, {self.tokens} tokens"

    def run(self, model: Any, compiled: bool, is_short_run: bool = False) -> RunResult:
        config, timer = model.config, _Timer(model.device)
        prompt, cache = _make_prompt(model, 1, self.tokens), StaticCache(config, self.tokens)
        cache.early_initialization(
            1, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        forward = model.get_compiled_call(CompileConfig()) if compiled else model
        for _ in range(self.repeats if compiled and not is_short_run else 3):
            cache.reset()
            timer.record_timestamp()
            with torch.no_grad():
                logits = forward(
                    prompt, **_make_cache_kwargs(model, cache), logits_to_keep=1
                ).logits
        timer.record_timestamp()
        return RunResult(prompt, logits[:, -1].clone(), timer.get_mean_interval())
