"""The MoE layer in plain PyTorch, and its error bounds. No bitlane kernel is used."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..quantized_tensor import QuantizedTensor
from ..quantized_weight import QuantizedWeight
from . import producer_reference, reference


@dataclass(frozen=True)
class Expected:
    values: Tensor
    bound: Tensor  # The maximum absolute error of each element


def _activate(gate_up_output: Tensor, gated: bool, activation: str, limit: float) -> Tensor:
    if not gated:
        return producer_reference.ACTIVATIONS[activation](gate_up_output)
    gate, up = gate_up_output.chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return producer_reference.ACTIVATIONS[activation](gate) * up


def _round_rotated_rows(rows: Tensor) -> Tensor:
    """Emulates the GPU, which rounds rotated `rows` to fp16 with a power-of-two scale per row."""
    row_scale = (rows.abs().amax(-1, keepdim=True).clamp_min(2.0**-100).log2().floor() - 12).exp2()
    rotated = producer_reference.rotate(rows / row_scale).half().double()
    return producer_reference.rotate(rotated) * row_scale


def compute_moe(
    x: Tensor | QuantizedTensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    limit: float = math.inf,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    rounds_gate_up_output: bool = False,
) -> Expected:
    """Computes the MoE layer in float64, with each GEMM's activations rounded as in `moe`.

    `rounds_gate_up_output` also rounds the output of the first GEMM, as in a block whose activation
    function is a separate launch.

    An accumulator that differs in its last bits can round an activation to the adjacent value. So
    the bound of an element allows one such ULP for each of its terms, added in quadrature, plus the
    roundings of each expert's output and of the final sum.
    """
    is_fp8 = gate_up.format == "fp8_block"
    dtype = x.dtype if isinstance(x, Tensor) else torch.bfloat16

    def round_activations(rows: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        if is_fp8:
            return reference.decode_fp8_block(*reference.encode_fp8_block(rows))
        rows = rows.to(dtype).double()
        return _round_rotated_rows(rows) if down.rotated and rows.is_cuda else rows

    rows = round_activations(x, dtype) if isinstance(x, Tensor) else producer_reference.decode(x)
    decode_gate_up, decode_down = map(producer_reference.make_weight_decoder, (gate_up, down))
    values, magnitudes, squares = rows.new_zeros(3, *rows.shape)
    for expert_id in topk_ids.unique().tolist():
        if not 0 <= (expert := expert_id - first_expert) < down.shape[0]:
            continue
        tokens, topk_indices = (topk_ids == expert_id).nonzero(as_tuple=True)
        gate_up_output = rows[tokens] @ decode_gate_up(expert).T
        if gate_up_bias is not None:
            gate_up_output += gate_up_bias[expert]
        if rounds_gate_up_output:
            gate_up_output = gate_up_output.to(dtype).double()
        hidden, matrix = (
            round_activations(_activate(gate_up_output, gate_up.gated, activation, limit)),
            decode_down(expert),
        )
        results = hidden @ matrix.T + (0 if down_bias is None else down_bias[expert])
        weights = topk_weights[tokens, topk_indices, None].double()
        values.index_add_(0, tokens, weights * results)
        magnitudes.index_add_(0, tokens, (weights * results).abs())
        # Duplicate IDs have identical errors, which add linearly instead of in quadrature.
        term_norms = weights.abs() * (hidden.square() @ matrix.square().T).sqrt()
        squares += torch.zeros_like(squares).index_add_(0, tokens, term_norms).square_()
    relative_ulp = 2.0**-3 if is_fp8 else 2.0**-7
    return Expected(values, 2.0**-7 * magnitudes + relative_ulp * squares.sqrt())


def check_routing(weights: Tensor, ids: Tensor, logits: Tensor, normalize: bool) -> None:
    """Checks top-k routing. An expert's rank is the number of experts with a larger logit, or with
    an equal logit and a lower ID."""
    values = logits.double()
    selected = values.gather(-1, ids)[..., None]
    has_lower_id = torch.arange(values.shape[-1], device=ids.device) < ids[..., None]
    others = values[..., None, :]
    ranks = ((others > selected) | ((others == selected) & has_lower_id)).sum(-1)
    expected_ranks = torch.arange(ids.shape[-1], device=ids.device).expand_as(ids)
    reference.require_within(ranks, expected_ranks.double(), 0, "the experts' ranks")
    probabilities = values.softmax(-1).gather(-1, ids)
    if normalize:
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    dtype_info = torch.finfo(weights.dtype)
    bound = (
        probabilities * (dtype_info.eps / 2 + 2.0**-17)
        + dtype_info.smallest_normal * dtype_info.eps
    )
    reference.require_within(weights, probabilities, bound, "the routing weights")


def check(result: Tensor, expected: Expected) -> None:
    reference.require_within(result, expected.values, expected.bound, "the MoE layer's result")
    is_finite = expected.values.isfinite()
    error = reference.compute_relative_error(result[is_finite], expected.values[is_finite])
    if error > 1e-2:
        raise reference.Mismatch(f"the MoE layer's relative error is {error:.3g}, above 1e-2")
