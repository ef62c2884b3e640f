"""Runs clang-format, ruff, mypy and clang-tidy on the whole checkout."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from building import CMAKE_DIR, ROOT, configure, run_command

CPP_DIRECTORIES = [ROOT / "include", ROOT / "csrc", ROOT / "examples"]


def make_clang_flags(compiler: str, flags: list[str]) -> list[str]:
    """Returns the part of `flags` that clang needs. It cannot parse nvcc's own options."""
    kept = []
    for flag, following in zip(flags, [*flags[1:], ""], strict=True):
        if flag.startswith(("-I", "-D", "-std=")):
            kept.append(flag)
        elif flag == "-isystem":
            kept += [flag, following]
    if Path(compiler).stem == "nvcc":
        cuda = Path(compiler).resolve().parents[1]
        kept += ["-x", "cuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={cuda}"]
        kept += ["-D__CUDACC_VER_MAJOR__=13"]  # CUTLASS looks for it to use CUDA's tensor maps.
        kept += ["-isystem", str(cuda / "include" / "cccl"), "-Wno-unknown-cuda-version"]
        kept += ["-Wno-unknown-attributes"]  # clang lacks __maxnreg__.
    else:  # The standard library of this GCC, where several are installed.
        libgcc = subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True)
        kept.append(f"--gcc-install-dir={Path(libgcc.strip()).parent}")
    return kept


def make_tidy_commands() -> list[list[str]]:
    """Returns one command per source file, however often the build compiles that file."""
    configure(tests=True)
    commands = {}
    for entry in json.loads((CMAKE_DIR / "compile_commands.json").read_text(encoding="utf-8")):
        if any(Path(entry["file"]).is_relative_to(directory) for directory in CPP_DIRECTORIES):
            compiler, *flags = shlex.split(entry["command"])
            commands[entry["file"]] = make_clang_flags(compiler, flags)
    return [["clang-tidy", "--quiet", file, "--", *flags] for file, flags in commands.items()]


def main() -> None:
    sources = [
        path
        for directory in CPP_DIRECTORIES
        for path in directory.rglob("*")
        if path.suffix in (".h", ".cuh", ".cpp", ".cu")
    ]
    run_command("clang-format", "--dry-run", "--Werror", *sources)
    run_command("ruff", "format", "--check")
    run_command("ruff", "check")
    run_command("mypy")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        statuses = list(pool.map(subprocess.call, make_tidy_commands()))
    if any(statuses):
        sys.exit("clang-tidy reported errors.")
    print("The linters found nothing.")


if __name__ == "__main__":
    main()
