"""Builds, verifies, benchmarks and, on request, profiles one kernel family.

A stage that fails ends the run with its status. Without PyTorch, the C++ programs do all stages.
"""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from building import CMAKE_DIR, PACKAGE_DIR, ROOT, build, run_command

REPORTS_DIR = ROOT / "build" / "reports"
Command = list[str | Path]


def plan_stages(
    family: str, variant: str | None, profile: bool, python: bool
) -> dict[str, list[Command]]:
    """Returns the commands of each stage after the build, in order."""
    forced = ["--variant", variant] if variant else []
    program = shutil.which(f"{family}_bench", path=CMAKE_DIR / "bin")  # Absent without CUDA.
    native: list[Command] = [[program, *forced]] if program else []

    def make_cli_commands(command: str) -> list[Command]:
        return [[sys.executable, "-m", "bitlane", command, family, *forced]] if python else []

    ctest: Command = ["ctest", "--test-dir", CMAKE_DIR, "--output-on-failure", "-R", f"^{family}$"]
    planned = {
        "verify": [ctest, *make_cli_commands("verify")],
        "bench": [*native, *make_cli_commands("bench")],
    }
    if profile:
        if not program:
            sys.exit("--profile needs a build with CUDA, but this one is for the CPU only")
        nsight = ROOT / "python" / "bitlane" / "benchmarks" / "nsight.py"
        planned["profile"] = [
            [sys.executable, nsight, REPORTS_DIR / family, *native[0], "--profile"]
        ]
    return planned


def main() -> None:
    families = sorted(directory.name for directory in (ROOT / "scripts" / "kernels").iterdir())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=families)
    parser.add_argument("--variant", metavar="N", help="force a variant by its number")
    parser.add_argument(
        "--profile", action="store_true", help="also run Nsight Compute and Systems"
    )
    parser.add_argument("--no-build", action="store_true", help="use what is in build/ as it is")
    options = parser.parse_args()

    python = importlib.util.find_spec("torch") is not None
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_DIR), inherited]))
    if not options.no_build:
        print("== build", flush=True)
        build(tests=True, python=python)
    stages = plan_stages(options.family, options.variant, options.profile, python)
    for stage, commands in stages.items():
        print(f"== {stage}", flush=True)
        for command in commands:
            run_command(*command)


if __name__ == "__main__":
    main()
