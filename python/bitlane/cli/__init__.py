"""The `bitlane` command-line interface."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from .. import variants
from .._ops import PACKAGE_DIR
from ..benchmarks import bench, profiling
from ..errors import ArgumentError, UnsupportedProblemError
from ..testing import stress, verify
from ..testing.case import Selection, WorkflowError
from . import demo, export_kernels, info


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bitlane", description="Low-bit inference kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build, the GPU and the kernel variants")
    commands.add_parser("demo", help="compare an MoE layer and an MLP with PyTorch's bf16")

    def add_stage(name: str, description: str) -> argparse.ArgumentParser:
        stage = commands.add_parser(name, help=description, description=description)
        family_names = ", ".join(variants.list_families())
        stage.add_argument(
            "families", nargs="*", metavar="family", help=f"{family_names} (default: all)"
        )
        stage.add_argument("--variant", metavar="N", help="force a variant by number, or 'all'")
        stage.add_argument("--case", default="", metavar="TEXT", help="filter the cases by name")
        return stage

    add_stage("verify", "check kernel variants against a reference, and print a report")
    bench_parser = add_stage("bench", "verify, then time against the installed baselines")
    bench_parser.add_argument(
        "--compile", action="store_true", help="also time under torch.compile"
    )
    bench_parser.add_argument(
        "--suite", default="main", choices=["main", "other"], help="shape set"
    )
    profile_parser = add_stage(
        "profile", "verify, then record one case with Nsight Compute and Systems"
    )
    models_parser = commands.add_parser("bench-models", help="time whole models against bf16")
    models_parser.add_argument(
        "--case", default="", metavar="TEXT", help="filter the cases by name"
    )
    for stage in (bench_parser, profile_parser, models_parser):
        stage.add_argument("--out", type=Path, default=Path("build/reports"), metavar="DIRECTORY")

    perplexity_parser = commands.add_parser(
        "perplexity", help="compare a model in bf16, FP8 and NVFP4"
    )
    perplexity_parser.add_argument(
        "model", help="the directory or Hub name of an unquantized model"
    )
    perplexity_parser.add_argument("text", type=Path, help="a UTF-8 file")
    perplexity_parser.add_argument(
        "--tokens", type=int, default=32768, metavar="N", help="token limit"
    )

    stress_parser = commands.add_parser("stress", help="check random calls of every operator")
    stress_parser.add_argument(
        "--cases", type=int, default=1000, metavar="N", help="number of cases"
    )
    stress_parser.add_argument(
        "--first", type=int, default=0, metavar="N", help="first case number"
    )
    stress_parser.add_argument("--seed", type=int, default=0, metavar="N")
    stress_parser.add_argument(
        "--no-guards", action="store_true", help="omit guard bytes, for sanitizers"
    )
    stress_parser.add_argument("--portable", action="store_true", help="only the portable variants")

    kernels_parser = commands.add_parser(
        "kernels", help="write a directory for Hugging Face's `kernels`"
    )
    kernels_parser.add_argument("--out", type=Path, default=Path("build"), metavar="DIRECTORY")
    commands.add_parser("cmake-prefix", help="print the CMAKE_PREFIX_PATH for find_package")
    return parser


def _require_writable(out: Path) -> None:
    """Checks that `out` is writable before a long run starts, without creating it."""
    directory = out.absolute()
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()):
        raise WorkflowError(
            f"--out must be a directory that can be written, got '{out}', and {existing} is not one"
        )


def _run_stage(options: argparse.Namespace) -> None:
    families = options.families or variants.list_families()
    selections = [Selection(name, options.variant, options.case) for name in families]
    if options.command == "verify":
        verify.run(selections)
        return
    for selection in selections:
        if options.command == "bench":
            bench.run(selection, options.suite, options.compile, options.out)
        else:
            profiling.run(selection, options.out)


def _require_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise WorkflowError(f"needs {name}. Install it with: pip install {name}")


def _import_model_command(name: str) -> ModuleType:
    _require_package("transformers")
    return importlib.import_module(f"..benchmarks.models.{name}", __package__)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _make_parser().parse_args(arguments)
    try:
        if "out" in options:
            _require_writable(options.out)
        if options.command in ("bench", "bench-models"):
            _require_package("matplotlib")
        if options.command == "info":
            info.run()
        elif options.command == "kernels":
            export_kernels.run(options.out)
        elif options.command == "cmake-prefix":
            print(PACKAGE_DIR)
        elif options.command == "demo":
            demo.run()
        elif options.command == "bench-models":
            _import_model_command("speed").run(options.case, options.out)
        elif options.command == "perplexity":
            _import_model_command("perplexity").run(options.model, options.text, options.tokens)
        elif options.command == "stress":
            stress_options = stress.Options(options.seed, not options.no_guards, options.portable)
            stress.run(options.first, options.cases, stress_options)
        else:
            _run_stage(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe. Python flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        is_bitlane_error = isinstance(
            error, WorkflowError | ArgumentError | UnsupportedProblemError
        )
        prefix = "" if is_bitlane_error else f"{type(error).__name__}: "
        print(f"bitlane {options.command}: {prefix}{error}", file=sys.stderr)
        return 1
    return 0
