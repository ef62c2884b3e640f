"""Shapes, allocation and checks for the tensors of a `QuantizedWeight`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _ops
from .errors import ArgumentError
from .quantized_tensor import FOUR_BIT

# A weight as operator arguments: codes, scales, global scales, encoding, gated, N and K. In the
# repacked layout, the first tensor holds both codes and scales, and the second is None.
WeightParts = tuple[Tensor, Tensor | None, Tensor | None, int, bool, int, int]

FORMATS = {name: _ops.FORMATS[name] for name in ("fp8_block", *FOUR_BIT)}
BLOCK = 128
_WEIGHT_TILE_SIZE, _WEIGHT_TILE_BYTES = 64, 2304


def get_row_major_shapes(
    shape: Sequence[int], format: str, gated: bool = False
) -> list[tuple[int, ...]]:
    """Returns the shapes of the codes and the scales of a row-major weight of `shape`."""
    *groups, n, k = shape
    if format in FOUR_BIT:
        return [(*groups, n, k // 2), (*groups, n, k // 16)]
    matrix_count = 2 if gated else 1
    return [
        (*groups, n, k),
        (*groups, matrix_count * -(-(n // matrix_count) // BLOCK), -(-k // BLOCK)),
    ]


def allocate_row_major(
    like: Tensor, shape: torch.Size, format: str, gated: bool
) -> tuple[Tensor, Tensor]:
    codes_shape, scales_shape = get_row_major_shapes(shape, format, gated)
    dtypes = (torch.uint8,) * 2 if format in FOUR_BIT else (torch.float8_e4m3fn, torch.float32)
    return like.new_empty(codes_shape, dtype=dtypes[0]), like.new_empty(
        scales_shape, dtype=dtypes[1]
    )


def allocate_repacked(like: Tensor, shape: torch.Size, gated: bool) -> Tensor:
    *groups, n, k = shape
    matrix_count = 2 if gated else 1
    tiles_n, tiles_k = -(-(n // matrix_count) // _WEIGHT_TILE_SIZE), -(-k // _WEIGHT_TILE_SIZE)
    return like.new_empty(
        *groups, matrix_count, tiles_n, tiles_k, _WEIGHT_TILE_BYTES, dtype=torch.uint8
    )


def convert_weight_layout(parts: WeightParts, codes: Tensor, scales: Tensor | None) -> WeightParts:
    """Copies the weight `parts` into row-major `codes` and `scales`. If `scales` is None, writes
    the repacked layout to `codes` instead. Returns the parts of the copy."""
    _ops.reorder(*parts[:2], None, *parts[3:], codes, scales, None, *parts[3:])
    return (codes, scales, *parts[2:])


def copy_if_misaligned(name: str, tensor: Tensor) -> Tensor:
    """Returns `tensor`, or a copy if it lacks the 16-byte alignment that the kernels require. A
    memory-mapped safetensors file guarantees only 8-byte alignment."""
    if torch.compiler.is_compiling() or tensor.data_ptr() % 16 == 0:
        return tensor
    require_storage(name, tensor)
    return tensor.clone()


def require_storage(name: str, tensor: Tensor) -> None:
    """Raises if the storage of `tensor` was freed, which can crash PyTorch's own operators."""
    if tensor.numel() and not torch.compiler.is_compiling() and not tensor.untyped_storage().size():
        raise ArgumentError(
            f"{name} must have storage for its shape {tuple(tensor.shape)}, got a storage that "
            "was freed"
        )


def has_ambiguous_scales(n: int, format: str, gated: bool) -> bool:
    """Returns whether block-FP8 scales for the two halves of `n` rows have the same shape as scales
    for one matrix of `n` rows, although their blocks cover different rows."""
    return gated and format == "fp8_block" and n // 2 % BLOCK > BLOCK // 2


def has_nonzero_codes(codes: Tensor) -> Tensor:
    """Returns, for each matrix of 4-bit `codes`, whether any code has a nonzero magnitude."""
    return (codes & 0x77).flatten(-2).any(-1).bool()


def mark_as_static(parts: WeightParts) -> None:
    """Marks the tensors of `parts` as static, so that `mode="reduce-overhead"` does not copy them
    before each replay. Equivalent to `torch._dynamo.mark_static_address`, whose import takes a
    second."""
    if not torch.compiler.is_compiling():
        for part in parts[:3]:
            if part is not None:
                part._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def broadcast_global_scale(scale: Tensor, weight_shape: torch.Size, gated: bool) -> Tensor:
    """Broadcasts the global `scale` from any accepted shape to `([G,] 2 if gated else 1)`."""
    groups = weight_shape[:-2]
    shape = (*groups, 2 if gated else 1)
    if scale.numel() == 1:
        return scale.reshape(()).expand(shape).contiguous()
    if scale.shape not in (shape, groups, (*groups, 1)):
        raise ArgumentError(
            f"global_scale must have one element, one for each group, or shape {shape}, "
            f"got {tuple(scale.shape)}"
        )
    return scale.reshape(*groups, -1).expand(shape).contiguous()
