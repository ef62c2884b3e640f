"""Quantized weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._weight_storage import (
    FORMATS,
    WeightParts,
    allocate_repacked,
    allocate_row_major,
    broadcast_global_scale,
    convert_weight_layout,
    copy_if_misaligned,
    has_ambiguous_scales,
    has_nonzero_codes,
    mark_as_static,
    require_storage,
)
from .errors import ArgumentError
from .quantization._checkpoint_layouts import detect_checkpoint_layout, get_checkpoint_layout
from .quantized_tensor import FOUR_BIT

_E4M3 = torch.float8_e4m3fn
_NARROW_SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class QuantizedWeight:
    """A quantized weight `(N, K)` or `(G, N, K)`, constructed from row-major tensors:

    | `format` | `codes` | `scales` |
    |---|---|---|
    | `"fp8_block"` | float8_e4m3fn `([G,] N, K)` | float32 `([G,] ceil(N / 128), ceil(K / 128))` |
    | `"nvfp4"`, `"e0m3"` | uint8 `([G,] N, K / 2)` | E4M3 `([G,] N, K / 16)`, not negative |

    If `gated`, the halves of N are two matrices, gate then up. In block FP8, each then has its own
    `ceil(N / 2 / 128)` rows of scales. If `N / 2 % 128 > 64`, an ungated matrix of N rows has the
    same number of scale rows, so gated scales need an axis for the halves:
    `([G,] 2, ceil(N / 2 / 128), ceil(K / 128))`. Scales narrower than float32 are converted to it.

    4-bit values are also multiplied by `global_scale`, or divided by it if `divides`. It is
    float32, with one element, shape `(G,)`, or shape `([G,] 2)` for gate and up. If `rotated`, each
    block holds the Hadamard transform of its values.

    On a GPU, the constructor copies a 4-bit weight into the repacked layout (`order == "cells"`),
    and the properties `codes` and `scales` then return row-major copies. `validate` rejects a 4-bit
    scale with the sign bit set, which would become NaN when repacked, and a global scale that
    multiplies nonzero codes by zero. Validation synchronizes.
    """

    # The dtype of the owning module. Models cast their input to `layer.weight.dtype`.
    dtype: torch.dtype | None = None

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        format: str,
        gated: bool = False,
        *,
        global_scale: Tensor | None = None,
        divides: bool = False,
        rotated: bool = False,
        validate: bool = True,
    ) -> None:
        encoding = _ops.get_option("format", format, FORMATS) + bool(rotated)
        if codes.dim() not in (2, 3):
            raise ArgumentError(
                f"codes must have 2 to 3 dimensions, got shape {tuple(codes.shape)}"
            )
        *groups, n, width = codes.shape
        k = 2 * width if format in FOUR_BIT else width
        self.shape = torch.Size((*groups, n, k))
        self.format, self.gated, self.rotated = format, gated, rotated
        self.global_scale, self.divides = global_scale, divides

        if format not in FOUR_BIT and scales.dtype in _NARROW_SCALE_DTYPES:
            scales = scales.float()
        if gated and format not in FOUR_BIT:
            scales = _merge_gated_scales(scales, self.shape)
        elif format not in FOUR_BIT and scales.dim() > codes.dim():
            raise ArgumentError(
                f"scales must have {codes.dim()} dimensions, got the shape {tuple(scales.shape)}. "
                "An axis for gate and up needs gated=True"
            )
        multipliers = None
        if global_scale is not None:
            multipliers = _compute_multipliers(global_scale, divides, self.shape, gated)
        self.parts: WeightParts = (codes, scales, multipliers, encoding, gated, n, k)
        if format in FOUR_BIT and validate:
            self._validate_scales()
        if format in FOUR_BIT and codes.is_cuda:
            self.parts = convert_weight_layout(
                self.parts, allocate_repacked(codes, self.shape, gated), None
            )
        mark_as_static(self.parts)

    @staticmethod
    def _wrap(parts: WeightParts, shape: torch.Size, format: str) -> "QuantizedWeight":
        """Returns an unrotated weight that wraps `parts`, without validating or copying them."""
        weight = QuantizedWeight.__new__(QuantizedWeight)
        weight.parts, weight.shape, weight.format = parts, shape, format
        weight.gated, weight.global_scale = parts[4], parts[2]
        weight.rotated = weight.divides = False
        return weight

    def _prepare_for(self, device: torch.device) -> "QuantizedWeight":
        """Returns the weight on `device`, in the layout that its kernels read. May be `self`."""
        needs_repacking = self.format in FOUR_BIT and device.type == "cuda"
        if self.device == device and needs_repacking == (self.parts[1] is None):
            return self
        return self.to(device)

    def _validate_scales(self) -> None:
        codes, scales, multipliers, _, gated, n, _ = self.parts
        assert scales is not None
        require_storage("scales", scales)
        if scales.numel() and scales.element_size() == 1:
            max_byte = int(scales.view(torch.uint8).max())
            if max_byte > 0x7F:
                raise ArgumentError(f"scales must not have a sign bit, got the byte {max_byte:#x}")
        if multipliers is None or (multipliers.isfinite() & (multipliers != 0)).all():
            return
        name = get_checkpoint_layout("nvfp4", self.divides).global_scale
        if self.divides and multipliers.isinf().any():
            raise ArgumentError(f"global_scale ({name}) must not be 0 as a divisor, got 0")
        if codes.dtype is torch.uint8 and n % (1 + gated) == 0:
            is_nonzero = has_nonzero_codes(codes.unflatten(-2, (1 + gated, -1)))
            if (is_nonzero & (multipliers == 0).to(codes.device)).any():
                raise ArgumentError(
                    f"global_scale ({name}) must not turn non-zero codes into zeros, got "
                    f"{'inf' if self.divides else 0}"
                )

    @classmethod
    def from_state_dict(
        cls, tensors: Mapping[str, Tensor], format: str, gated: bool = False
    ) -> "QuantizedWeight":
        """Loads one layer's `tensors`, named as by DeepSeek, ModelOpt or compressed-tensors."""
        layout = detect_checkpoint_layout(tensors, format)
        names, divides = layout.weight_names, layout.global_scale_is_reciprocal
        for name in names:
            if name not in tensors:
                raise ArgumentError(f"tensors must hold {name!r}, got {list(tensors)}")
        if "pre_quant_scale" in tensors:
            raise ArgumentError(
                "tensors must not hold 'pre_quant_scale', which multiplies the activations. "
                "Pass it to their producer as channel_scale"
            )
        codes, scales, global_scale, *_ = *(tensors[name] for name in names), None
        codes = copy_if_misaligned(layout.codes, codes)
        return cls(codes, scales, format, gated, global_scale=global_scale, divides=divides)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the current weight in the checkpoint layout, with the global scale in the form in
        which it was given."""
        if self.rotated:
            raise ArgumentError("rotated weights have no checkpoint layout. Use torch.save")
        names = get_checkpoint_layout(self.format, self.divides).weight_names
        scale = self._get_global_scale()
        if scale is None:
            scale = torch.ones((), dtype=torch.float32, device=self.device)
        return {
            n: t.detach()
            for n, t in zip(names, (*self._get_checkpoint_tensors(), scale), strict=False)
        }

    def __getstate__(self) -> dict[str, Any]:
        # float8 tensors are stored as uint8, because `pickle.loads` fails on them.
        codes, scales = (t.detach() for t in self._get_unpacked_tensors())
        codes, scales = (t.view(torch.uint8) if t.dtype is _E4M3 else t for t in (codes, scales))
        return {"codes": codes, "scales": scales, **self._get_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] not in FOUR_BIT:
            state = {**state, "codes": state["codes"].view(_E4M3)}
            if state["gated"]:
                state["scales"] = state["scales"].unflatten(-2, (2, -1))
        QuantizedWeight.__init__(self, **state, validate=False)

    def _get_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("format", "gated", "divides", "rotated")}
        return options | {"global_scale": self._get_global_scale()}

    def _get_global_scale(self) -> Tensor | None:
        """Returns `global_scale`. If an in-place write has made it differ from the multipliers that
        the kernels read, returns the global scale derived from those multipliers."""
        multipliers, scale = self.parts[2], self.global_scale
        if multipliers is None:
            return None
        if scale is multipliers and not self.divides:
            return multipliers.detach()
        if scale is not None:
            expected = _compute_multipliers(scale, self.divides, self.shape, self.gated)
            if multipliers.is_meta or torch.equal(expected, multipliers):
                return scale.detach()
        multipliers = multipliers.detach() if self.gated else multipliers.detach()[..., 0]
        return multipliers.reciprocal() if self.divides else multipliers

    def _get_checkpoint_tensors(self) -> tuple[Tensor, Tensor]:
        codes, scales = self._get_unpacked_tensors()
        if has_ambiguous_scales(self.shape[-2], self.format, self.gated):
            scales = scales.unflatten(-2, (2, -1))
        return codes, scales

    def _get_unpacked_tensors(self) -> tuple[Tensor, Tensor]:
        codes, scales = self.parts[:2]
        if scales is None:
            codes, scales = allocate_row_major(codes, self.shape, self.format, self.gated)
            convert_weight_layout(self.parts, codes, scales)
        return codes, scales.view(_E4M3) if scales.dtype is torch.uint8 else scales

    @property
    def codes(self) -> Tensor:
        return self._get_checkpoint_tensors()[0]

    @property
    def scales(self) -> Tensor:
        return self._get_checkpoint_tensors()[1]

    @property
    def order(self) -> str:
        return "cells" if self.parts[1] is None else "public"

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts[:3] if part is not None)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        options = self._get_options()
        if options["global_scale"] is not None:
            options["global_scale"] = options["global_scale"].to(device)
        codes, scales = self._get_checkpoint_tensors()
        return QuantizedWeight(codes.to(device), scales.to(device), **options, validate=False)

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
    ) -> Tensor:
        """Returns the dequantized values, with any rotation undone. `dtype` is float32, float16 or
        bfloat16, and is ignored if `out` is given."""
        if out is None:
            out = self.parts[0].new_empty(self.shape, dtype=dtype)
        _ops.dequantize_weight(*self._get_unpacked_tensors(), *self.parts[2:], out)
        return out


torch.serialization.add_safe_globals([QuantizedWeight])


def _compute_multipliers(
    global_scale: Tensor, is_reciprocal: bool, shape: torch.Size, gated: bool
) -> Tensor:
    return broadcast_global_scale(
        global_scale.reciprocal() if is_reciprocal else global_scale, shape, gated
    )


def _merge_gated_scales(scales: Tensor, shape: torch.Size) -> Tensor:
    """Returns the FP8 `scales` of a gated weight of `shape`, without an axis for the halves."""
    if scales.dim() == len(shape) + 1 and scales.shape[-3] == 2:
        return scales.flatten(-3, -2)
    if has_ambiguous_scales(shape[-2], "fp8_block", gated=True):
        raise ArgumentError(
            f"scales must have an axis for the halves of a gated weight with N = {shape[-2]}, got "
            f"the shape {tuple(scales.shape)}, which also fits one matrix. If gate and up have "
            "their own blocks, pass scales.unflatten(-2, (2, -1)). If the blocks run across both, "
            "as in a checkpoint's fused gate_up_proj, pass gated=False"
        )
    return scales


def require_weight(name: str, weight: object) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentError(f"{name} must be a QuantizedWeight, got {type(weight).__name__}")
