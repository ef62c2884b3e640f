"""Low-bit inference kernels."""

from . import distributed, flashrt, gemm, nn, variants
from .errors import ArgumentError, UnsupportedProblemError
from .ops import _cpu_gemm  # noqa: F401  (registers operators)
from .ops.conv import conv2d, conv3d
from .ops.dense_gemm import dense_gemm
from .ops.linear import grouped_linear, linear
from .ops.moe import moe, moe_scratch_bytes, route
from .ops.norms import channel_norm, layer_norm, rms_norm
from .ops.producers import activation, gated_activation, quantize
from .ops.quantize_weight import quantize_weight
from .quantization.quantize_model import quantize_model
from .quantized_tensor import QuantizedTensor
from .quantized_weight import QuantizedWeight
from .variants import init, is_available

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "QuantizedTensor",
    "QuantizedWeight",
    "UnsupportedProblemError",
    "activation",
    "channel_norm",
    "conv2d",
    "conv3d",
    "dense_gemm",
    "distributed",
    "flashrt",
    "gated_activation",
    "gemm",
    "grouped_linear",
    "init",
    "is_available",
    "layer_norm",
    "linear",
    "moe",
    "moe_scratch_bytes",
    "nn",
    "quantize",
    "quantize_model",
    "quantize_weight",
    "rms_norm",
    "route",
    "variants",
]
