"""The entry point for Hugging Face's `kernels`: the FlashRT functions and the native API.

`bitlane kernels` copies this file to the `__init__.py` of the exported directory, and the package
to its `bitlane/` subdirectory.
"""

import filecmp
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any


def _is_importable(bundled_package: Path) -> bool:
    """Returns whether `import bitlane` finds a package with the same files as `bundled_package`."""
    spec = importlib.util.find_spec("bitlane")
    if spec is None or spec.origin is None:
        return False
    installed = Path(spec.origin).parent
    files = (path for path in bundled_package.rglob("*") if path.is_file())
    names = [path.relative_to(bundled_package) for path in files if path.suffix != ".pyc"]
    _, different, missing = filecmp.cmpfiles(
        bundled_package, installed, map(str, names), shallow=False
    )
    return not (different or missing)


def _load_package() -> ModuleType:
    """Imports the installed package if it is identical to the bundled one, and otherwise the
    bundled one.

    A process can register the operators only once. Reusing the installed package lets `import
    bitlane` come before or after this module, and gives both the same classes.
    """
    is_installed = _is_importable(Path(__file__).parent / "bitlane")
    return importlib.import_module("bitlane" if is_installed else ".bitlane", __name__)


_package = _load_package()
_names = {
    name: getattr(module, name)
    for module in (_package, _package.flashrt)
    for name in module.__all__
}
globals().update(_names)
__all__ = sorted(_names)
__version__ = _package.__version__


def __getattr__(name: str) -> Any:
    """Imports the subpackages that bitlane loads lazily."""
    if name.startswith("_") or not importlib.util.find_spec(f".{name}", _package.__name__):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", _package.__name__)
