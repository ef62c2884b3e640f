"""`bitlane kernels`: exports this build as a directory that Hugging Face's `kernels` loads.

The directory is named after its platform, and contains `metadata.json`, an entry point and the
package.
"""

import base64
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from .._ops import LIBRARY_DIR, PACKAGE_DIR
from ..testing.case import WorkflowError

_METADATA = "metadata.json"


def get_directory_name(platform: Mapping[str, str]) -> str:
    """Returns a name such as `torch-stable-abi210-cu130-x86_64-linux`. `platform` is the content of
    the `platform.json` that CMake writes."""
    backend = f"cu{platform['cuda']}" if platform["cuda"] else "cpu"
    parts = (platform["torch_abi"], backend, platform["machine"], platform["system"].lower())
    return "torch-stable-abi" + "-".join(parts).replace(".", "")


def _list_files(directory: Path) -> dict[str, Path]:
    """Returns the files by relative path. Like `kernels`, excludes bytecode and the metadata."""
    return {
        path.relative_to(directory).as_posix(): path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.suffix != ".pyc" and path != directory / _METADATA
    }


def _hash_files(directory: Path) -> dict[str, str]:
    return {
        name: base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
        for name, path in _list_files(directory).items()
    }


def _make_metadata(backend: str, hashes: Mapping[str, str]) -> dict[str, Any]:
    """Returns the content of `metadata.json`.

    `kernels` imports a directory once per ID, so the ID is derived from the file hashes. The
    backend lists no architectures: on an unsupported GPU, bitlane itself reports how to rebuild.
    """
    fingerprint = hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12]
    return {
        "name": "bitlane",
        "id": f"_bitlane_{backend}_{fingerprint}",
        "version": int(__version__.split(".")[0]),
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": hashes},
    }


def _is_unmodified_export(directory: Path) -> bool:
    """Returns whether `directory` is an earlier export in which nothing was changed or added."""
    try:
        metadata = json.loads((directory / _METADATA).read_bytes())
        return bool(metadata == _make_metadata(metadata["backend"]["type"], _hash_files(directory)))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _write_export(directory: Path, backend: str) -> None:
    sources = {f"bitlane/{name}": path for name, path in _list_files(PACKAGE_DIR).items()}
    sources["__init__.py"] = Path(__file__).with_name("_kernels_entry.py")
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)
    metadata = _make_metadata(backend, _hash_files(directory))
    (directory / _METADATA).write_text(json.dumps(metadata, indent=1), encoding="utf-8")


def run(out: Path) -> None:
    platform = json.loads((LIBRARY_DIR / "platform.json").read_bytes())
    directory = out.resolve() / get_directory_name(platform)
    if directory.is_relative_to(PACKAGE_DIR.resolve()):
        raise WorkflowError(f"--out must lie outside the package {PACKAGE_DIR}, got '{out}'")
    if directory.is_symlink() or (directory.exists() and not _is_unmodified_export(directory)):
        raise WorkflowError(
            f"{directory} exists, and is not as this command wrote it. "
            "Remove it, or choose another --out"
        )
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Renaming leaves no partial directory, and is safe while a process has the old library mapped.
    with tempfile.TemporaryDirectory(dir=directory.parent) as staging:
        _write_export(Path(staging, "new"), "cuda" if platform["cuda"] else "cpu")
        if directory.exists():
            directory.rename(Path(staging, "old"))
        Path(staging, "new").rename(directory)
    print(
        f"Wrote {directory}. To load it:\n\n    kernels.get_local_kernel(Path({str(directory)!r}))"
    )
