"""ModelOpt's `hf_quant_config.json`, which transformers does not read.

Older ModelOpt checkpoints declare their scheme only in that file, and would otherwise load as
unquantized. TensorRT-LLM reads the scheme only from that file, so it is also written.
"""

import json
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from .. import __version__
from ..errors import ArgumentError
from ._scheme import Scheme

_FILE_NAME = "hf_quant_config.json"
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def _read_quant_config(
    pretrained_model_name_or_path: Any, options: dict[str, Any]
) -> dict[str, Any] | None:
    file = cached_file(
        pretrained_model_name_or_path,
        _FILE_NAME,
        **{name: options[name] for name in _HUB_OPTIONS if name in options},
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    if file is None:
        return None
    try:
        return {**json.loads(Path(file).read_bytes())["quantization"], "quant_method": "modelopt"}
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{file} must be JSON with a 'quantization' object: {error}") from None


def _write_quant_config(scheme: Scheme, file: Path) -> None:
    settings = scheme.to_dict()
    settings = settings.get("quantization", settings)
    quantization = {
        "quant_algo": settings["quant_algo"],
        "kv_cache_quant_algo": "FP8" if settings.get("kv_cache_scheme") else None,
        "group_size": 16,
        "exclude_modules": settings.get("ignore", []),
    }
    names = (*quantization, "has_zero_point", "pre_quant_scale")
    quantization |= {name: settings[name] for name in names if name in settings}
    # Inference engines read the producer's name as the name of the format.
    producer = {"name": "modelopt", "version": f"bitlane {__version__}"}
    content = json.dumps({"producer": producer, "quantization": quantization}, indent=2)
    file.write_text(f"{content}\n", encoding="utf-8")


def _is_stale(file: Path, scheme: Any) -> bool:
    """Returns whether `file` describes a checkpoint that one with `scheme` has overwritten.

    ModelOpt writes its own file before it saves a config without a scheme, so that file is not
    stale.
    """
    return isinstance(scheme, Scheme) or (scheme is None and b'"bitlane ' in file.read_bytes())


def _patch_save_pretrained() -> None:
    original = PreTrainedConfig.save_pretrained

    @wraps(original)
    def save_pretrained(config: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        result = original(config, save_directory, *arguments, **options)
        scheme, file = (
            getattr(config, "quantization_config", None),
            Path(save_directory, _FILE_NAME),
        )
        if isinstance(scheme, Scheme) and scheme.quant_method == "modelopt":
            _write_quant_config(scheme, file)
        elif file.is_file() and _is_stale(file, scheme):
            file.unlink()
        return result

    PreTrainedConfig.save_pretrained = save_pretrained


def install_patches() -> None:
    _patch_save_pretrained()
    original = PreTrainedConfig.get_config_dict.__func__

    @wraps(original)
    def get_config_dict(cls: type, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        source = pretrained_model_name_or_path
        settings, unused = original(cls, source, **options)
        stored_config = settings.get("quantization_config") or {}
        lacks_quant_method = (
            settings and "quant_method" not in stored_config and not Path(source).is_file()
        )
        if lacks_quant_method and (scheme := _read_quant_config(source, options)):
            settings["quantization_config"] = stored_config | scheme
        return settings, unused

    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)  # type: ignore[arg-type]
