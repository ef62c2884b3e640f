"""Block-FP8 weights with partial blocks, to which transformers would apply the wrong scales.

To dequantize, transformers divides an axis into equal blocks: 192 rows become 96 and 96, not 128
and 64. It also concatenates an expert's gate and up weights, and their scales, into one matrix. If
all blocks along such an axis have the same scale, every loader computes the same values. E4M3 is a
floating-point format, so a larger scale costs precision only for values below 2^-14 of the maximum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._weight_storage import BLOCK, has_ambiguous_scales


def find_misread_axes(shape: Sequence[int]) -> list[int]:
    """Returns the axes of `shape` along which transformers dequantizes with wrong block bounds.

    The result is empty unless both axes divide evenly into blocks, because transformers otherwise
    raises.
    """
    if any(size % -(-size // BLOCK) for size in shape):
        return []
    return [axis for axis, size in enumerate(shape) if size > BLOCK and size % BLOCK]


def is_misread_when_stacked(shape: Sequence[int]) -> bool:
    """Returns whether transformers uses wrong block bounds along N for gate and up of `shape`."""
    return has_ambiguous_scales(2 * shape[0], "fp8_block", gated=True)


def unify_scales(scales: Sequence[Tensor], axes: Sequence[int], is_stacked: bool) -> list[Tensor]:
    """Replaces each of `scales` by its maximum along `axes`.

    If `is_stacked`, the result is instead the maximum along N over all of `scales`.
    """
    unified = [s.amax(list(axes), keepdim=True).expand_as(s) if axes else s for s in scales]
    if is_stacked:
        unified = [torch.cat(unified).amax(0, keepdim=True).expand_as(s) for s in scales]
    return [tensor.contiguous() for tensor in unified]


def encode_with_scales(weight: Tensor, scales: Tensor) -> Tensor:
    """Returns the E4M3 codes of `weight` for block `scales` no smaller than its default scales."""
    n, k = weight.shape
    divisors = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return (weight.float() / divisors).to(torch.float8_e4m3fn)
