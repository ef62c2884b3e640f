"""The mixture-of-experts (MoE) layer and its top-k routing."""

import math

import torch
from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import QuantizedTensor, flatten_tensor
from ..quantized_weight import QuantizedWeight, require_weight

# Maps each name to the activation that is applied to gate, and the offset that is added to up.
ACTIVATIONS = {name: (activation_id, 0.0) for name, activation_id in _ops.ACTIVATIONS.items()}
ACTIVATIONS["swiglu_oai"] = (_ops.QUICK_GELU, 1.0)

MAX_ROUTED_EXPERTS, MAX_ROUTED_TOP_K = 1024, 32


def route(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool = True,
    dtype: torch.dtype = torch.float32,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `logits.softmax(-1).topk(top_k)` in one launch.

    Returns `(topk_weights, topk_ids)` for `moe`. Among equal logits, the lowest expert id comes
    first. A NaN logit makes all weights of its token NaN.

    Args:
        logits: float32, float16 or bfloat16 `(..., E)`, for up to 1024 experts.
        top_k: the number of experts per token, at most 32.
        normalize: whether each token's weights are normalized to sum to one.
        dtype: the dtype of the weights, unless `out` is given. The ids are int64.
        out: the weights and the ids, both `(..., top_k)`.
    """
    if not 1 <= top_k <= MAX_ROUTED_TOP_K:
        raise ArgumentError(f"top_k must be from 1 to {MAX_ROUTED_TOP_K}, got {top_k}")
    if out is None:
        shape = (*logits.shape[:-1], top_k)
        out = logits.new_empty(*shape, dtype=dtype), logits.new_empty(*shape, dtype=torch.int64)
    elif out[0].shape[-1:] != (top_k,):
        raise ArgumentError(f"out must have rows of top_k, {top_k}, got {tuple(out[0].shape)}")
    _ops.route(logits, *out, normalize)
    return out


def moe(
    x: Tensor | QuantizedTensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    workspace: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sums `weight * down @ (activation(gate @ x) * (up @ x))` over each token's experts.

    Args:
        x: float16 or bfloat16 `(..., H)`. With block-FP8 experts, it may already be FP8.
        gate_up: `(E, 2 I, H)`, built with `gated=True`. `"relu2"` also accepts an ungated
            `(E, I, H)`.
        down: `(E, H, I)`, in the same format. With block FP8, the activations of each GEMM are
            quantized per 1x128 block. With 4-bit formats, `x` stays unquantized (W4A16). 16-bit
            intermediates are bfloat16.
        topk_ids: int32 or int64 `(..., top_k)`. An id outside `first_expert` + [0, E) contributes
            nothing, and its weight is ignored. A repeated id contributes each time.
        topk_weights: float32, float16 or bfloat16, with the shape of `topk_ids`.
        activation: `"silu"`, `"gelu"`, `"gelu_tanh"`, `"relu2"`, or GPT-OSS's `"swiglu_oai"`, which
            is `gate * sigmoid(1.702 * gate) * (up + 1)`.
        limit: clamps gate to at most `limit`, and up to [-limit, limit], before the activation.
        gate_up_bias: `(E, 2 I)`, in the dtype of the output.
        down_bias: `(E, H)`, in the dtype of the output.
        first_expert: the global id of the first local expert.
        total_experts: the expert count across all shards, if these E experts are one shard. The
            heuristic uses it to select kernels.
        workspace: uint8, of at least `moe_scratch_bytes` bytes. Allocated per call if omitted.
        out: `(..., H)`, in the dtype of a 16-bit `x`. For an FP8 `x`, the dtype defaults to that of
            a bias, else bfloat16.
    """
    require_weight("gate_up", gate_up)
    require_weight("down", down)
    activation_id, up_offset = _ops.get_option("activation", activation, ACTIVATIONS)
    x_parts = flatten_tensor(x)
    if out is None:
        dtype_source = x if x_parts[0] is x else down_bias if gate_up_bias is None else gate_up_bias
        dtype = getattr(dtype_source, "dtype", torch.bfloat16)
        out = x_parts[0].new_empty(*x_parts[0].shape or (0,), dtype=dtype)
    _ops.moe(
        *x_parts,
        *gate_up.parts,
        *down.parts,
        topk_ids,
        topk_weights,
        out,
        gate_up_bias,
        down_bias,
        activation_id,
        gate_up.gated or activation != "relu2",
        math.inf if limit is None else limit,
        up_offset,
        first_expert,
        total_experts or 0,
        workspace,
    )
    return out


def moe_scratch_bytes(tokens: int, top_k: int, down: QuantizedWeight) -> int:
    """Returns the workspace size of `moe` in bytes, for experts like `down` `(E, H, I)`."""
    require_weight("down", down)
    if len(down.shape) != 3:
        raise ArgumentError(f"down must have 3 dimensions, got shape {tuple(down.shape)}")
    return int(_ops.native.get_moe_workspace_size(tokens, top_k, *down.shape, down.parts[3]))
