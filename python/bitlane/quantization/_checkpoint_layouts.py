"""The tensor names of a quantized linear layer in public checkpoint formats."""

from collections.abc import Container
from dataclasses import dataclass

from .. import _ops


@dataclass(frozen=True)
class CheckpointLayout:
    format: str
    codes: str
    scales: str
    global_scale: str | None = None
    input_scale: str | None = None  # The activations' global scale
    global_scale_is_reciprocal: bool = False  # Applies to both global scales

    @property
    def weight_names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.codes, self.scales, self.global_scale) if name)


BLOCK_FP8 = CheckpointLayout("fp8_block", "weight", "weight_scale_inv")
MODELOPT = CheckpointLayout("nvfp4", "weight", "weight_scale", "weight_scale_2", "input_scale")
COMPRESSED_FP8 = CheckpointLayout("fp8_block", "weight", "weight_scale")
COMPRESSED_NVFP4 = CheckpointLayout(
    "nvfp4", "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", True
)

_DEFAULT_LAYOUTS = {"fp8_block": BLOCK_FP8, "nvfp4": MODELOPT}
_COMPRESSED_TENSORS_LAYOUTS = {"fp8_block": COMPRESSED_FP8, "nvfp4": COMPRESSED_NVFP4}


def get_checkpoint_layout(format: str, compressed_tensors: bool = False) -> CheckpointLayout:
    layouts = _COMPRESSED_TENSORS_LAYOUTS if compressed_tensors else _DEFAULT_LAYOUTS
    return _ops.get_option("the format of a checkpoint", format, layouts)


def detect_checkpoint_layout(
    names: Container[str], format: str, prefix: str = ""
) -> CheckpointLayout:
    """Returns the checkpoint layout of the layer whose tensor `names` start with `prefix`."""
    marker_name = COMPRESSED_NVFP4.codes if format == "nvfp4" else COMPRESSED_FP8.scales
    return get_checkpoint_layout(format, prefix + marker_name in names)
