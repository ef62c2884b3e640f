"""Runs one case of `bitlane bench-models` in a worker process."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from ...testing import model_reference, reference
from ...testing.case import WorkflowError
from ...transformers import _attention, _guard_skipping
from . import random_models
from .workloads import Decode, Prefill

BF16, TUNED_BF16 = "bf16", "tuned bf16"
# The maximum relative errors against a bf16 reference that quantizes at the same points: for each
# module on the same input, in its worst block of columns, and for the logits of one decoder layer.
_MAX_MODULE_ERROR, _MAX_LOGIT_ERROR = 0.03, 0.05


@dataclass(frozen=True)
class Case:
    model: str
    sizes: dict[str, Any]
    workload: Decode | Prefill
    weights: str  # A quantized format, BF16 or TUNED_BF16

    @property
    def name(self) -> str:
        return f"{self.model}, {self.workload}"

    @property
    def is_quantized(self) -> bool:
        return self.weights not in (BF16, TUNED_BF16)


_model: Any = None


def _tune_bf16_model(model: Any, case: Case) -> None:
    """Applies the optimizations that need no bitlane kernels: grouped-query attention, Dynamo guard
    skipping and, for batch sizes above 1, grouped GEMMs. `generate` keeps the grouped GEMMs only if
    they are registered under another name."""
    _attention.enable_grouped_query_attention(model)
    _guard_skipping.enable_guard_skipping(model)
    if isinstance(case.workload, Decode) and case.workload.batch > 1:
        ExpertsInterface.register("grouped", ExpertsInterface()["grouped_mm"])
        model.config._experts_implementation = "grouped"


def _check_modules(case: Case, model: Any, reference_model: Any) -> None:
    tokens = torch.randint(model.config.vocab_size, (1, 256), device=model.device)
    errors = model_reference.compare_modules(
        model, reference_model, lambda m: m(tokens, logits_to_keep=1, use_cache=False)
    ).output_errors
    for name, error in errors.items():
        if not error < _MAX_MODULE_ERROR:
            raise WorkflowError(f"{case.name}, {case.weights}: {name} has an error of {error:.3f}")


def prepare_case(case: Case, device: torch.device) -> tuple[float, float]:
    """Verifies and compiles the model, then releases its GPU memory. Returns the relative error of
    the compiled model's logits, and the layers' memory as a fraction of bf16's."""
    global _model
    torch.manual_seed(0)
    reference_model = random_models.make_single_layer_model(case.sizes, device)
    if case.is_quantized:
        _model = random_models.make_quantized_copy(reference_model, case.weights)
        _check_modules(case, _model, reference_model)
    else:
        _model = random_models.copy_layers(reference_model)
    if case.weights == TUNED_BF16:
        _tune_bf16_model(_model, case)
    memory_fraction = random_models.get_layer_bytes(_model) / random_models.get_layer_bytes(
        reference_model
    )
    torch.cuda.empty_cache()
    with model_reference.quantize_activations(reference_model, _model):
        random_models.replicate_layers(_model, case.sizes["num_hidden_layers"])
        with random_models.keep_only_last_layer(_model):
            run = case.workload.run(_model, compiled=True, is_short_run=True)
        expected = reference_model(run.tokens, logits_to_keep=1, use_cache=False).logits[:, -1]
    for model in (_model, reference_model):
        random_models.move_model(model, torch.device("cpu"))
    torch.cuda.empty_cache()
    error = reference.compute_relative_error(run.logits, expected.double())
    if not error < _MAX_LOGIT_ERROR:
        raise WorkflowError(f"{case.name}, {case.weights}: the logits have an error of {error:.3f}")
    return error, memory_fraction


def measure_case(case: Case, device: torch.device) -> tuple[float, float]:
    """Returns the milliseconds per step, compiled and eager."""
    random_models.move_model(_model, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = min(case.workload.run(_model, compiled=True).milliseconds for _ in range(2))
    return compiled, case.workload.run(_model, compiled=False).milliseconds
