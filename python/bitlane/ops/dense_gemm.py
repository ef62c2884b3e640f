"""Dense GEMM with unquantized operands."""

from torch import Tensor

from .. import _ops
from ..errors import ArgumentError
from ..quantized_tensor import QuantizedTensor
from ._output_spec import GlobalScale, ProducerOutput, allocate_output, make_output_arguments


def dense_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    split_k: int | None = None,
    to: str | None = None,
    global_scale: GlobalScale = None,
    layout: str | None = None,
    rotate: bool | None = None,
    channel_scale: Tensor | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> ProducerOutput:
    """Computes `activation(alpha * a @ b.T + beta * c + bias)` for `a` `(..., K)`, `b` `(N, K)`.

    All inputs are float16, bfloat16 or float32. float32 is multiplied as TF32. K elements must
    occupy a multiple of 16 bytes, and N must be a multiple of 8. `c` `(..., N)` may alias `out`,
    and is not read if `beta` is 0.

    `split_k` is the number of K partitions, whose float32 partial sums are reduced in a fixed
    order. By default the heuristic selects it. `to` and the options after it are described in
    `bitlane.ops.producers`, and require N to be a multiple of 16.
    """
    activation_id = _ops.get_option("activation", activation, _ops.OPTIONAL_ACTIVATIONS)
    if split_k == 0:
        raise ArgumentError("split_k must be positive, got 0")
    if out is None:
        out = allocate_output(a, (*a.shape[:-1], *b.shape[:1]), to, global_scale, layout, rotate)
    output_arguments = make_output_arguments(out, to, global_scale, layout, rotate)
    _ops.dense_gemm(
        a, b, *output_arguments, channel_scale, c, bias, alpha, beta, activation_id, split_k or 0
    )
    return out
