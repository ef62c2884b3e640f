"""Builds the checkout into build/cmake, and installs the Python package into build/package."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CMAKE_DIR = ROOT / "build" / "cmake"
PACKAGE_DIR = ROOT / "build" / "package"


def run_command(*command: str | Path) -> None:
    """Runs a command in the checkout. If it fails, this program ends with its status."""
    if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(status)


def configure(*, tests: bool, python: bool = True) -> None:
    settings = {
        "Python_EXECUTABLE": sys.executable,
        "BITLANE_TESTS": tests,
        "BITLANE_PYTHON": python,
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    run_command("cmake", "-S", ROOT, "-B", CMAKE_DIR, "-G", "Ninja", *definitions)


def build(*, tests: bool, python: bool = True) -> None:
    configure(tests=tests, python=python)
    run_command("cmake", "--build", CMAKE_DIR)
    run_command("cmake", "--install", CMAKE_DIR, "--prefix", PACKAGE_DIR)


if __name__ == "__main__":
    build(tests="--tests" in sys.argv)
