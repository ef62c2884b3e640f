"""FlashRT's element-wise functions. `merged` is `(R, 2D)`, gate then up.

FlashRT's `silu_mul` functions for fp16 and NVFP4 compute tanh-GELU. These compute SiLU, unless they
are given `activation="gelu_tanh"`.
"""

import torch
from torch import Tensor

from .. import _ops
from ._calls import (
    ARGUMENT_NAMES,
    BF16,
    FP16,
    ArgumentNames,
    CodesAndScales,
    allocate_linear,
    allocate_swizzled,
    check_tensor,
    get_e0m3_encoding,
    run_fp4_operator,
    run_operator,
)

_GATE_ACTIVATIONS = {name: _ops.ACTIVATIONS[name] for name in ("silu", "gelu_tanh")}
_MERGED_NAMES = {**ARGUMENT_NAMES, "x": "merged"}
_SF_NAMES = {**_MERGED_NAMES, "out.scales": "sf_swizzled"}
_LINEAR_NAMES = {**ARGUMENT_NAMES, "x": "input", "out.scales": "scale_factors"}
_DEQUANTIZE_NAMES = {"codes": "packed", "scales": "sfa"}
_PAIR_NAMES = {
    **ARGUMENT_NAMES,
    "x.codes": "gate_packed",
    "x.scales": "gate_sfa",
    "up.codes": "up_packed",
    "up.scales": "up_sfa",
    "out.codes": "out_packed",
    "out.scales": "out_sfa",
}


def _run_gated_activation(
    merged: Tensor,
    activation: str,
    inv_s: Tensor | None,
    packed: Tensor | None,
    sfa: Tensor | None,
    encoding: int = _ops.NVFP4,
    dtype: torch.dtype = FP16,
    names: ArgumentNames = _MERGED_NAMES,
) -> CodesAndScales:
    rows, width = check_tensor("merged", merged, dtype)
    out = allocate_swizzled(merged, rows, width // 2, packed, sfa)
    input_arguments = (
        merged,
        None,
        None,
        _ops.UNQUANTIZED,
        _ops.get_option("activation", activation, _GATE_ACTIVATIONS),
    )
    return run_fp4_operator(_ops.gated_halves, names, out, encoding, inv_s, *input_arguments)


def silu_mul_fp4_sfa_fp16(
    merged: Tensor,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
    *,
    activation: str = "silu",
) -> CodesAndScales:
    """Computes `silu(gate) * up`."""
    return _run_gated_activation(merged, activation, None, packed, sfa)


silu_mul_fp4_sfa_v2_fp16 = silu_mul_fp4_sfa_fp16


def silu_mul_quant_nvfp4_swizzled_fp16(
    merged: Tensor,
    *,
    packed: Tensor | None = None,
    sf_swizzled: Tensor | None = None,
    activation: str = "silu",
) -> CodesAndScales:
    """Computes `silu(gate) * up`."""
    return _run_gated_activation(merged, activation, None, packed, sf_swizzled, names=_SF_NAMES)


def silu_mul_quantize_fp4_sfa_bf16(
    merged: Tensor, *, packed: Tensor | None = None, sfa: Tensor | None = None
) -> CodesAndScales:
    """Computes `silu(gate) * up`. FlashRT's function of this name also computes SiLU."""
    return _run_gated_activation(merged, "silu", None, packed, sfa, dtype=BF16)


def silu_mul_mul_fp4_sfa_v2_fp16(
    merged: Tensor,
    inv_s: Tensor,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
    *,
    activation: str = "silu",
) -> CodesAndScales:
    """Computes `silu(gate) * up * inv_s`."""
    return _run_gated_activation(merged, activation, inv_s, packed, sfa)


def gelu_mul_nvfp4_fp16(
    merged: Tensor, *, packed: Tensor | None = None, sfa: Tensor | None = None
) -> CodesAndScales:
    """Computes `gelu(gate) * up`, with the tanh form."""
    return _run_gated_activation(merged, "gelu_tanh", None, packed, sfa)


def gelu_mul_nvfp4_bf16(
    merged: Tensor,
    inv_s: Tensor | None = None,
    *,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes `gelu(gate) * up * inv_s`, with the tanh form."""
    return _run_gated_activation(merged, "gelu_tanh", inv_s, packed, sfa, dtype=BF16)


def gelu_mul_e0m3_fp16(
    merged: Tensor,
    *,
    use_rht: bool = False,
    packed: Tensor | None = None,
    sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes `gelu(gate) * up`, with the tanh form, in E0M3."""
    return _run_gated_activation(merged, "gelu_tanh", None, packed, sfa, get_e0m3_encoding(use_rht))


def silu_mul_two_mul_fp4_to_fp4(
    gate_packed: Tensor,
    gate_sfa: Tensor,
    up_packed: Tensor,
    up_sfa: Tensor,
    inv_s: Tensor | None,
    out_packed: Tensor | None = None,
    out_sfa: Tensor | None = None,
    *,
    activation: str = "silu",
) -> CodesAndScales:
    """Computes `silu(gate) * up * inv_s`, from NVFP4."""
    rows, packed_width = check_tensor("gate_packed", gate_packed, torch.uint8)
    out = allocate_swizzled(gate_packed, rows, 2 * packed_width, out_packed, out_sfa)
    input_arguments = (gate_packed, gate_sfa, None, _ops.NVFP4, up_packed, up_sfa, None, _ops.NVFP4)
    activation_id = _ops.get_option("activation", activation, _GATE_ACTIVATIONS)
    return run_fp4_operator(
        _ops.gated_pair, _PAIR_NAMES, out, _ops.NVFP4, inv_s, *input_arguments, activation_id
    )


def silu_mul_two_fp4_to_fp4(
    gate_packed: Tensor,
    gate_sfa: Tensor,
    up_packed: Tensor,
    up_sfa: Tensor,
    out_packed: Tensor | None = None,
    out_sfa: Tensor | None = None,
    *,
    activation: str = "silu",
) -> CodesAndScales:
    """Computes `silu(gate) * up`, from NVFP4."""
    return silu_mul_two_mul_fp4_to_fp4(
        gate_packed, gate_sfa, up_packed, up_sfa, None, out_packed, out_sfa, activation=activation
    )


def geglu_two_mul_nvfp4_native(
    gate_packed: Tensor,
    gate_sfa: Tensor,
    up_packed: Tensor,
    up_sfa: Tensor,
    inv_s: Tensor,
    out_packed: Tensor | None = None,
    out_sfa: Tensor | None = None,
) -> CodesAndScales:
    """Computes `gelu(gate) * up * inv_s`, with the tanh form, from NVFP4."""
    return silu_mul_two_mul_fp4_to_fp4(
        gate_packed, gate_sfa, up_packed, up_sfa, inv_s, out_packed, out_sfa, activation="gelu_tanh"
    )


def relu2_quant_nvfp4_swizzled_fp16(
    x: Tensor, *, packed: Tensor | None = None, sfa: Tensor | None = None
) -> CodesAndScales:
    """Computes `max(x, 0) ** 2`."""
    rows, width = check_tensor("x", x, FP16)
    out = allocate_swizzled(x, rows, width, packed, sfa)
    return run_fp4_operator(
        _ops.activation, ARGUMENT_NAMES, out, _ops.NVFP4, None, x, _ops.ACTIVATIONS["relu2"]
    )


def quantize_bf16_to_nvfp4_linear(
    input: Tensor, *, packed: Tensor | None = None, scale_factors: Tensor | None = None
) -> CodesAndScales:
    """Quantizes `input` to NVFP4, with row-major scales `(R, D / 16)`."""
    out = allocate_linear(input, check_tensor("input", input, BF16), packed, scale_factors)
    encoding = _ops.NVFP4 + _ops.LINEAR
    return run_fp4_operator(
        _ops.activation, _LINEAR_NAMES, out, encoding, None, input, _ops.NO_ACTIVATION
    )


def dequantize_fp4_sfa_fp16(packed: Tensor, sfa: Tensor, out: Tensor | None = None) -> Tensor:
    """Dequantizes the NVFP4 codes `packed` and scales `sfa` to float16, which is exact."""
    rows, packed_width = check_tensor("packed", packed, torch.uint8)
    if out is None:
        out = packed.new_empty(rows, 2 * packed_width, dtype=FP16)
    else:
        check_tensor("out", out, FP16)
    run_operator(_ops.dequantize, _DEQUANTIZE_NAMES, packed, sfa, None, _ops.NVFP4, out)
    return out
