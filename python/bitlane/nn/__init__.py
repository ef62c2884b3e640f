"""Modules with quantized weights, for any PyTorch model."""

from .experts import Experts
from .feed_forward import FeedForward
from .linear import Linear
from .norms import LayerNorm, RMSNorm
from .packed_module import PackedModule

__all__ = ["Experts", "FeedForward", "LayerNorm", "Linear", "PackedModule", "RMSNorm"]
