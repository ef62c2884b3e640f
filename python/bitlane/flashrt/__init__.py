"""FlashRT's `fp4-fused-ops` functions, as adapters to the native producers."""

from typing import Any

from ..errors import ArgumentError
from ..quantized_tensor import get_swizzled_size
from .adaptive_norms import (
    ada_rms_norm_quant_nvfp4_swizzled_bf16,
    ada_rms_norm_quant_nvfp4_swizzled_fp16,
    adaptive_rms_norm_e0m3_fp16,
    adaptive_rms_norm_fp8_static_fp16,
    adaptive_rms_norm_nvfp4_bf16,
    adaptive_rms_norm_nvfp4_fp16,
    gate_res_ada_rms_norm_quant_fp8_static_fp16,
    gate_res_ada_rms_norm_quant_nvfp4_swizzled_bf16,
    gate_res_ada_rms_norm_quant_nvfp4_swizzled_fp16,
    gated_residual_adaptive_rms_norm_e0m3_fp16,
    gated_residual_adaptive_rms_norm_nvfp4_bf16,
    gated_residual_adaptive_rms_norm_nvfp4_fp16,
)
from .elementwise import (
    dequantize_fp4_sfa_fp16,
    geglu_two_mul_nvfp4_native,
    gelu_mul_e0m3_fp16,
    gelu_mul_nvfp4_bf16,
    gelu_mul_nvfp4_fp16,
    quantize_bf16_to_nvfp4_linear,
    relu2_quant_nvfp4_swizzled_fp16,
    silu_mul_fp4_sfa_fp16,
    silu_mul_fp4_sfa_v2_fp16,
    silu_mul_mul_fp4_sfa_v2_fp16,
    silu_mul_quant_nvfp4_swizzled_fp16,
    silu_mul_quantize_fp4_sfa_bf16,
    silu_mul_two_fp4_to_fp4,
    silu_mul_two_mul_fp4_to_fp4,
)
from .norms import (
    layer_norm_fp8_bf16,
    layer_norm_fp8_fp16,
    layer_norm_nvfp4_bf16,
    layer_norm_nvfp4_fp16,
    residual_add_rms_norm_fp4_sfa_fp16,
    residual_add_rms_norm_fp4_sfa_v2_fp16,
    residual_add_rms_norm_mul_fp4_sfa_fp16,
    residual_add_rms_norm_nvfp4_bf16,
    residual_add_rms_norm_quant_nvfp4_swizzled_bf16,
    rms_norm_fp4_sfa_fp16,
    rms_norm_mul_nvfp4_bf16,
    rms_norm_quantize_fp4_sfa_bf16,
)
from .video import bf16_rms_norm_ncdhw, bf16_rms_silu_ncdhw, rms_silu_nvfp4_ndhwc_bf16

__all__ = [
    "ada_rms_norm_quant_nvfp4_swizzled_bf16",
    "ada_rms_norm_quant_nvfp4_swizzled_fp16",
    "adaptive_rms_norm_e0m3_fp16",
    "adaptive_rms_norm_fp8_static_fp16",
    "adaptive_rms_norm_nvfp4_bf16",
    "adaptive_rms_norm_nvfp4_fp16",
    "bf16_rms_norm_ncdhw",
    "bf16_rms_silu_ncdhw",
    "dequantize_fp4_sfa_fp16",
    "gate_res_ada_rms_norm_quant_fp8_static_fp16",
    "gate_res_ada_rms_norm_quant_nvfp4_swizzled_bf16",
    "gate_res_ada_rms_norm_quant_nvfp4_swizzled_fp16",
    "gated_residual_adaptive_rms_norm_e0m3_fp16",
    "gated_residual_adaptive_rms_norm_nvfp4_bf16",
    "gated_residual_adaptive_rms_norm_nvfp4_fp16",
    "geglu_two_mul_nvfp4_native",
    "gelu_mul_e0m3_fp16",
    "gelu_mul_nvfp4_bf16",
    "gelu_mul_nvfp4_fp16",
    "layer_norm_fp8_bf16",
    "layer_norm_fp8_fp16",
    "layer_norm_nvfp4_bf16",
    "layer_norm_nvfp4_fp16",
    "quantize_bf16_to_nvfp4_linear",
    "relu2_quant_nvfp4_swizzled_fp16",
    "residual_add_rms_norm_fp4_sfa_fp16",
    "residual_add_rms_norm_fp4_sfa_v2_fp16",
    "residual_add_rms_norm_mul_fp4_sfa_fp16",
    "residual_add_rms_norm_nvfp4_bf16",
    "residual_add_rms_norm_quant_nvfp4_swizzled_bf16",
    "rms_norm_fp4_sfa_fp16",
    "rms_norm_mul_nvfp4_bf16",
    "rms_norm_quantize_fp4_sfa_bf16",
    "rms_silu_nvfp4_ndhwc_bf16",
    "sfa_size_bytes",
    "silu_mul_fp4_sfa_fp16",
    "silu_mul_fp4_sfa_v2_fp16",
    "silu_mul_mul_fp4_sfa_v2_fp16",
    "silu_mul_quant_nvfp4_swizzled_fp16",
    "silu_mul_quantize_fp4_sfa_bf16",
    "silu_mul_two_fp4_to_fp4",
    "silu_mul_two_mul_fp4_to_fp4",
]


def sfa_size_bytes(rows: int, dim: int, is_sfb: bool = False, device: Any = None) -> int:
    """Returns the size of swizzled scales in bytes. `is_sfb` and `device` do not affect it."""
    if rows < 0 or dim < 0 or dim % 16:
        raise ArgumentError(
            f"rows and dim must not be negative, and 16 must divide dim, got {rows} and {dim}"
        )
    return get_swizzled_size(rows, dim)
