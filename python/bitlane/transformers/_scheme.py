"""The `quantization_config` of a checkpoint."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import ArgumentError
from ..quantization._checkpoint_layouts import (
    BLOCK_FP8,
    COMPRESSED_FP8,
    COMPRESSED_NVFP4,
    MODELOPT,
    CheckpointLayout,
)

_COMPRESSED_FORMATS = {COMPRESSED_NVFP4: "nvfp4-pack-quantized", COMPRESSED_FP8: "float-quantized"}
_COMPRESSED_WEIGHTS: dict[CheckpointLayout, dict[str, Any]] = {
    COMPRESSED_NVFP4: {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    COMPRESSED_FP8: {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
}
_SYMMETRIC_FLOATS = {"type": "float", "symmetric": True}


class Scheme(QuantizationConfigMixin):
    """A quantization config that rejects unsupported settings, and is saved as it was loaded."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        parsers = {
            "modelopt": _parse_modelopt,
            "fp8": _parse_block_fp8,
            "compressed-tensors": _parse_compressed_tensors,
        }
        self.quant_method = _require_setting(settings, "quant_method", list(parsers))
        self.layout = parsers[self.quant_method](settings)
        # The prefixes of the quantized layers, if this scheme was loaded from a checkpoint.
        self.loaded_layers: set[str] | None = None

    @property
    def quantizes_activations(self) -> bool:
        """Whether the config declares quantized activations, regardless of stored input scales."""
        settings = self.settings.get("quantization", self.settings)
        if self.quant_method == "modelopt":
            return bool(settings["quant_algo"] != "W4A16_NVFP4")
        groups = (settings.get("config_groups") or {}).values()
        return any((group.get("input_activations") or {}).get("num_bits") == 4 for group in groups)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)


def _require_setting(
    settings: Mapping[str, Any], name: str, allowed: Sequence[Any], path: str = ""
) -> Any:
    """Returns `settings[name]`, which must be in `allowed`. None there makes it optional."""
    value = settings.get(name)
    if value not in allowed:
        rule = " or ".join(repr(option) for option in allowed if option is not None)
        raise ArgumentError(f"quantization_config.{path}{name} must be {rule}, got {value!r}")
    return value


def _parse_modelopt(settings: Mapping[str, Any]) -> CheckpointLayout:
    settings = settings.get("quantization", settings)
    _require_setting(settings, "quant_algo", ["NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"])
    _require_setting(settings, "group_size", [16, None])
    return MODELOPT


def _parse_block_fp8(settings: Mapping[str, Any]) -> CheckpointLayout:
    _require_setting(settings, "weight_block_size", [[128, 128]])
    _require_setting(settings, "activation_scheme", ["dynamic", None])
    _require_setting(settings, "fmt", ["e4m3", None])
    return BLOCK_FP8


def _parse_compressed_tensors(settings: Mapping[str, Any]) -> CheckpointLayout:
    layouts = {name: layout for layout, name in _COMPRESSED_FORMATS.items()}
    layout = layouts[_require_setting(settings, "format", list(layouts))]
    _require_setting(settings, "transform_config", [{}, None])
    _require_setting(
        settings.get("sparsity_config") or {}, "format", ["dense", None], "sparsity_config."
    )
    for name, group in (settings.get("config_groups") or {}).items():
        for setting, value in (_COMPRESSED_WEIGHTS[layout] | _SYMMETRIC_FLOATS).items():
            _require_setting(
                group.get("weights") or {}, setting, [value], f"config_groups.{name}.weights."
            )
    return layout


def make_scheme(
    layout: CheckpointLayout, unquantized: list[str], has_awq_scales: bool = False
) -> Scheme:
    """Returns the scheme for weights in `layout` that were rounded without calibration."""
    if layout == BLOCK_FP8:
        return Scheme(
            quant_method="fp8",
            fmt="e4m3",
            activation_scheme="dynamic",
            weight_block_size=[128, 128],
            modules_to_not_convert=unquantized,
        )
    weights = _COMPRESSED_WEIGHTS[COMPRESSED_NVFP4 if layout == MODELOPT else layout]
    group = {"targets": ["Linear"], "weights": weights | _SYMMETRIC_FLOATS | {"dynamic": False}}
    common_settings: dict[str, Any] = {"config_groups": {"group_0": group}, "ignore": unquantized}
    if layout == MODELOPT:
        algorithm = "NVFP4_AWQ" if has_awq_scales else "W4A16_NVFP4"
        return Scheme(
            quant_method="modelopt", quant_algo=algorithm, group_size=16, **common_settings
        )
    if layout == COMPRESSED_FP8:
        activations = {"num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}
        group["input_activations"] = activations | _SYMMETRIC_FLOATS
    group["format"] = common_settings["format"] = _COMPRESSED_FORMATS[layout]
    return Scheme(
        quant_method="compressed-tensors", quantization_status="compressed", **common_settings
    )
