"""A checkpoint's files, as one mapping that reads each tensor on access."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ArgumentError

_QUANTIZED_DTYPES = ("U8", "I8", "F4", "F6", "F8")


class Checkpoint(Mapping[str, Tensor]):
    """The tensors in `files`. `rename` maps a checkpoint key to the model's tensor name."""

    def __init__(self, files: Sequence[str], rename: Callable[[str], str]) -> None:
        self._locations: dict[str, tuple[Any, str]] = {}
        for path in map(Path, files):
            file = _open_safetensors(path)
            self._locations |= {rename(key): (file, key) for key in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        file, key = self._locations[name]
        return file.get_tensor(key)  # type: ignore[no-any-return]

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def is_quantized(self, name: str) -> bool:
        """Returns whether the tensor `name` exists and has at most 8 bits per element."""
        file, key = self._locations.get(name, (None, ""))
        return file is not None and file.get_slice(key).get_dtype().startswith(_QUANTIZED_DTYPES)


def _open_safetensors(path: Path) -> Any:
    if path.suffix != ".safetensors":
        raise ArgumentError(f"a quantized checkpoint must be in safetensors files, got {path}")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ArgumentError(f"{path} {_describe_corruption(path)} ({error})") from None


def _describe_corruption(path: Path) -> str:
    """Diagnoses `path`. A safetensors file is an 8-byte header size, the header and the tensors."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - header_bytes
        if data_bytes < 0:
            return "is truncated in its header, or is no safetensors file"
        try:
            header = json.loads(file.read(header_bytes))
        except ValueError:
            return "has a damaged header"
    header.pop("__metadata__", None)
    end_offsets = sorted((entry["data_offsets"][1], key) for key, entry in header.items())
    truncated_keys = [key for end, key in end_offsets if end > data_bytes]
    return (
        f"is truncated, from the tensor {truncated_keys[0]} on" if truncated_keys else "is damaged"
    )
