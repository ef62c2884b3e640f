"""The producers' math and output formats in plain PyTorch. No bitlane kernel is used."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized_tensor import QuantizedTensor
from ..quantized_weight import QuantizedWeight
from . import reference
from .reference import E4M3_MAX, Mismatch, require_within

FP8 = torch.float8_e4m3fn
FP4_CODE_VALUES = {"nvfp4": [0, 0.5, 1, 1.5, 2, 3, 4, 6], "e0m3": [0, 1, 2, 3, 4, 5, 6, 7]}
# The allowed fp32 arithmetic error of a value before quantization, relative to its block's amax.
RELATIVE_TOLERANCE = 2.0**-16
# Terms of magnitude about 1 can cancel, which leaves an error that is independent of the result.
ABSOLUTE_TOLERANCE = 2e-6

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def compute_gated_activation(x: Tensor, activation: str) -> Tensor:
    gate, up = x.double().chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def compute_norm(x: Tensor, subtract_mean: bool, eps: float, **terms: Tensor) -> Tensor:
    """Computes a norm in float64. `terms` have `rms_norm`'s argument names, and broadcast to
    `x`."""
    z = x.double() * terms.get("residual_gate", 1) + terms.get("residual", 0)
    if subtract_mean:
        z = z - z.mean(-1, keepdim=True)
    y = z * (z.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y * terms.get("weight", 1) + terms.get("bias", 0)
    return y + y * terms.get("scale", 0) + terms.get("shift", 0)


def rotate(values: Tensor) -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    blocks: Tensor = values.unflatten(-1, (-1, 16))
    return (blocks @ values.new_tensor(signs)).flatten(-2)


def swizzle(scales: Tensor) -> Tensor:
    """Converts `scales` of shape `(rows, blocks)` to the swizzled layout, with zero padding."""
    padded = F.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def get_linear_scales(x: QuantizedTensor) -> Tensor:
    """Returns the scale bytes of the 4-bit tensor `x` in shape `(..., D / 16)`."""
    assert x.scales is not None
    scales = x.scales.view(torch.uint8)
    if x.layout == "linear":
        return scales
    rows, blocks = x.shape[:-1].numel(), x.shape[-1] // 16
    row_tile_count, column_tile_count = -(-rows // 128), -(-blocks // 4)
    tiles = (
        scales[: row_tile_count * column_tile_count * 512]
        .view(row_tile_count, column_tile_count, 32, 4, 4)
        .permute(0, 3, 2, 1, 4)
    )
    return tiles.reshape(128 * row_tile_count, 4 * column_tile_count)[:rows, :blocks].reshape(
        *x.shape[:-1], blocks
    )


def _decode_fp4_codes(x: QuantizedTensor) -> Tensor:
    """Returns the unscaled value of each code of `x`, in shape `(..., D / 16, 16)`."""
    code_values = torch.tensor(FP4_CODE_VALUES[x.format], dtype=torch.float64, device=x.device)
    codes = torch.stack([x.codes & 15, x.codes >> 4], -1).flatten(-2).unflatten(-1, (-1, 16))
    return torch.cat([code_values, -code_values])[codes.int()]


def _get_global_scale(x: QuantizedTensor) -> float:
    return 1.0 if x.global_scale is None else float(x.global_scale)


def decode(x: Tensor | QuantizedTensor) -> Tensor:
    if isinstance(x, Tensor):
        return x.double()
    if x.scales is None:
        return x.codes.double() * _get_global_scale(x)
    if x.format == "fp8_block":
        return reference.decode_fp8_block(x.codes, x.scales)
    values = (_decode_fp4_codes(x) * get_linear_scales(x).view(FP8).double()[..., None]).flatten(-2)
    return (rotate(values) if x.rotated else values) * _get_global_scale(x)


def make_weight_decoder(weight: QuantizedWeight) -> Callable[[int], Tensor]:
    """Returns a function that maps a group index to its dequantized matrix in float64."""
    group_count, part_count = weight.shape[:-2].numel(), 1 + weight.gated
    codes, scales = (
        t.reshape(group_count, part_count, -1, t.shape[-1]) for t in (weight.codes, weight.scales)
    )
    global_scales = codes.new_ones(1, dtype=torch.float64)
    if weight.global_scale is not None:
        global_scales = weight.global_scale.double() ** (-1 if weight.divides else 1)
    global_scales = global_scales.view(
        group_count if global_scales.numel() > 1 else 1, -1, 1, 1
    ).expand(group_count, -1, 1, 1)

    def decode_matrix(group: int) -> Tensor:
        if weight.format == "fp8_block":
            values = reference.decode_fp8_block(codes[group], scales[group], reference.BLOCK)
        else:
            blocks = (codes[group], scales[group], weight.format)
            values = decode(QuantizedTensor(*blocks, layout="linear", rotated=weight.rotated))
        return values.mul_(global_scales[group]).flatten(0, 1)

    return decode_matrix


def encode_fp4(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Returns the codes and row-major scale bytes of finite `values`, by the definition of
    `format`, without a global scale."""
    code_values = torch.tensor(FP4_CODE_VALUES[format], dtype=torch.float32, device=values.device)
    blocks = values.float().unflatten(-1, (-1, 16))
    amax = blocks.abs().amax(-1, keepdim=True)
    scales = (amax / code_values[-1:]).clamp(2.0**-9, E4M3_MAX).to(FP8)
    ratios = blocks.abs() * scales.float().reciprocal()
    midpoints = (code_values[1:] + code_values[:-1]) / 2
    below, above = (torch.bucketize(ratios, midpoints, right=right) for right in (False, True))
    codes = (below.where(below % 2 == 0, above) + 8 * blocks.signbit()) * (amax > 0)
    codes = codes.flatten(-2).byte()
    return codes[..., ::2] + 16 * codes[..., 1::2], (scales.view(torch.uint8) * (amax > 0))[..., 0]


def _check_e4m3(codes: Tensor, expected: Tensor, tolerance: Tensor, label: str) -> None:
    expected = expected.clamp(-E4M3_MAX, E4M3_MAX)
    require_within(codes, expected, reference.compute_e4m3_half_ulp(expected) + tolerance, label)


def _check_fp4(x: QuantizedTensor, expected: Tensor) -> None:
    code_values = expected.new_tensor(FP4_CODE_VALUES[x.format])
    blocks = (rotate(expected) if x.rotated else expected).unflatten(
        -1, (-1, 16)
    ) / _get_global_scale(x)
    amax = blocks.abs().amax(-1, keepdim=True)
    tolerance = RELATIVE_TOLERANCE * amax + ABSOLUTE_TOLERANCE / _get_global_scale(x)
    scale_bytes = get_linear_scales(x)
    scales = scale_bytes.view(FP8).double()[..., None]
    expected_scales = (
        (amax / code_values[-1]).clamp_min(2.0**-9).where((amax > tolerance) | (scales > 0), 0)
    )
    _check_e4m3(scales, expected_scales, tolerance, "the scales")

    scales = scales.clamp_min(2.0**-9)
    ratios = (blocks / scales).clamp(-code_values[-1], code_values[-1])
    half_ulp = (
        code_values.diff()[
            torch.bucketize(ratios.abs().contiguous(), code_values[1:-1], out_int32=True)
        ]
        / 2
    )
    require_within(_decode_fp4_codes(x), ratios, half_ulp + tolerance / scales, "the codes")
    if x.layout == "swizzled" and x.scales is not None:
        padded = swizzle(scale_bytes.reshape(-1, scale_bytes.shape[-1]))
        if not torch.equal(x.scales.view(torch.uint8)[: len(padded)], padded):
            raise Mismatch("the padding of the scales is not zero")


def check(result: Tensor | QuantizedTensor, expected: Tensor) -> None:
    """Checks that every scale and code of `result` is the correct rounding of a value within
    `RELATIVE_TOLERANCE` and `ABSOLUTE_TOLERANCE` of `expected`."""
    tolerance = RELATIVE_TOLERANCE * expected.abs() + ABSOLUTE_TOLERANCE
    if isinstance(result, Tensor):
        half_ulp = expected.abs() * torch.finfo(result.dtype).eps / 2
        require_within(result, expected, half_ulp + tolerance, "the result")
    elif result.scales is None:
        scale = _get_global_scale(result)
        _check_e4m3(result.codes, expected / scale, tolerance / scale, "the codes")
    elif result.format == "fp8_block":
        reference.check_fp8_block(result.codes, result.scales, expected, 2.0**-18)
    else:
        _check_fp4(result, expected)


def compute_exact_gemm(
    x: Tensor | QuantizedTensor, weight: QuantizedWeight, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Calls `reference.compute_exact_gemm` on the decoded `x` and `weight`."""
    rows = decode(x).view(-1, weight.shape[-1])
    shape = torch.Size((weight.shape[:-2].numel(), *weight.shape[-2:]))
    return reference.compute_exact_gemm(
        rows.__getitem__, make_weight_decoder(weight), shape, groups
    )
