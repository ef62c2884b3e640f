"""Tests the installed package, its export for Hugging Face's `kernels`, and its CMake package.

The tests do not compile the library: they install or copy the existing build.
"""

import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import bitlane
from bitlane import cli, variants
from bitlane.cli import export_kernels

ROOT = Path(__file__).parents[2]
CMAKE_DIR = ROOT / "build/cmake"
PACKAGE = Path(bitlane.__file__).parent
PLATFORM = json.loads((PACKAGE / "lib/platform.json").read_text())
BACKEND = "cuda" if variants.get_built_architectures() else "cpu"

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
needs_build_tree = pytest.mark.skipif(
    not (CMAKE_DIR / "cmake_install.cmake").exists(), reason="needs the build tree"
)
needs_kernels = pytest.mark.skipif(
    not importlib.util.find_spec("kernels"), reason="needs the kernels package"
)


def run_command(*command, expected_status=0, **options):
    """Runs `command`, checks its exit status, and returns its combined stdout and stderr."""
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert process.returncode == expected_status, process.stdout
    return process.stdout


def run_python(*arguments, site, cwd):
    """Runs Python with `PYTHONPATH` set to `site`, or empty if `site` is None."""
    environment = {**os.environ, "PYTHONPATH": str(site or ""), "PYTHONDONTWRITEBYTECODE": "1"}
    return run_command(sys.executable, *arguments, env=environment, cwd=cwd)


def get_modification_times(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in files}


# The Python package


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A site-packages directory with the wheel's files, relocated after installation."""
    original_prefix = tmp_path_factory.mktemp("install") / "first"
    run_command("cmake", "--install", CMAKE_DIR, "--prefix", original_prefix)
    return original_prefix.rename(original_prefix.with_name("moved"))


@needs_build_tree
def test_install_contains_only_package_files(site):
    assert [path.name for path in site.iterdir()] == ["bitlane"]
    files = list(get_modification_times(site / "bitlane"))
    sources = {
        name
        for name in get_modification_times(ROOT / "python/bitlane")
        if not name.endswith(".pyc")
    }
    built = {name for name in files if name.startswith(("include/", "lib/cmake/"))}
    built |= {"lib/_native.abi3.so", "lib/libbitlane.so", "lib/libbitlane_timing.so"}
    assert set(files) == sources | built | {"lib/platform.json"}


@pytest.mark.parametrize("name", ["_native.abi3.so", "libbitlane.so", "libbitlane_timing.so"])
def test_library_requires_at_most_gcc_14_runtime(name):
    """Wheels run on machines without the compiler. `std::format`, for one, needs GCC 16's."""
    binary = (PACKAGE / "lib" / name).read_bytes()
    for prefix, max_version in (rb"GLIBCXX_3\.4\.", 33), (rb"CXXABI_1\.3\.", 15):
        assert max(map(int, re.findall(prefix + rb"(\d+)\0", binary))) <= max_version


@needs_build_tree
def test_commands_run_outside_source_tree(site, tmp_path):
    before = get_modification_times(site)
    program = """
        from bitlane.cli import main
        case = ["grouped_gemm", "--case", "K 512"]
        for command in ["cmake-prefix"], ["info"], ["demo"], ["verify", *case], ["bench", *case]:
            assert main(command) == 0, command
    """
    output = run_python("-c", textwrap.dedent(program), site=site, cwd=tmp_path)
    assert str(site / "bitlane") in output.splitlines()
    reports = {f"build/reports/grouped_gemm.{suffix}" for suffix in ("md", "json", "png")}
    assert set(get_modification_times(tmp_path)) == reports
    assert get_modification_times(site) == before


@pytest.mark.parametrize("command", ["bench", "profile", "kernels"])
def test_unwritable_output_directory_is_rejected_early(command, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main([command, "--out", str(tmp_path / "file/reports")]) == 1
    output = capsys.readouterr()
    assert "--out must be a directory that can be written" in output.err
    assert not output.out


# The exported directory for `kernels`


def export_kernels_directory(out):
    assert cli.main(["kernels", "--out", str(out)]) == 0
    (directory,) = out.iterdir()
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return export_kernels_directory(tmp_path_factory.mktemp("repository") / "build")


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    """A site-packages directory with a modified copy of the package."""
    site = tmp_path_factory.mktemp("other")
    shutil.copytree(PACKAGE, site / "bitlane")
    with (site / "bitlane/ops/norms.py").open("a") as source:
        source.write("# Changed\n")
    return site


def run_with_kernels(program, directory, site):
    """Runs `program` in a subprocess in which `load()` loads the export in `directory`."""
    preamble = f"""
        from pathlib import Path
        import kernels, pytest, torch
        def load(path={str(directory)!r}):
            return kernels.get_local_kernel(Path(path))
    """
    source = textwrap.dedent(preamble) + textwrap.dedent(program)
    return run_python("-c", source, site=site, cwd=directory.parents[1])


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (("2.10", "13.0", "x86_64", "Linux"), "torch-stable-abi210-cu130-x86_64-linux"),
        (("2.12", "13.2", "aarch64", "Linux"), "torch-stable-abi212-cu132-aarch64-linux"),
        (("2.10", "", "x86_64", "Linux"), "torch-stable-abi210-cpu-x86_64-linux"),
    ],
)
def test_directory_name_encodes_platform(values, name):
    platform_info = dict(zip(("torch_abi", "cuda", "machine", "system"), values, strict=True))
    assert export_kernels.get_directory_name(platform_info) == name


def test_platform_json_matches_build():
    assert (PLATFORM["machine"], PLATFORM["system"]) == (platform.machine(), platform.system())
    assert re.fullmatch(r"\d+\.\d+" if BACKEND == "cuda" else "", PLATFORM["cuda"])


def skip_if_torch_cuda_mismatches():
    build_version, torch_version = (
        (text or "0.0").split(".") for text in (PLATFORM["cuda"], torch.version.cuda)
    )
    if BACKEND == "cuda" and (
        build_version[0] != torch_version[0] or int(build_version[1]) > int(torch_version[1])
    ):
        pytest.skip(f"needs a PyTorch for CUDA {PLATFORM['cuda']} or a later minor version")


@needs_kernels
def test_installation_docs_example(directory):
    skip_if_torch_cuda_mismatches()
    example = (ROOT / "docs/installing.md").read_text().split("```python\n")[1].split("```")[0]
    if BACKEND == "cpu":
        example = example.replace('Path("build")', 'Path("build"), backend="cpu"')
    assert run_with_kernels(example + "print(*y.shape)", directory, None) == "10 64\n"


@needs_kernels
def test_kernels_selects_directory_by_name(directory):
    skip_if_torch_cuda_mismatches()
    program = f"""
        for path in Path("."), Path("build"):
            print(Path(kernels.get_local_kernel(path, backend={BACKEND!r}).__file__).resolve())
    """
    assert (
        run_with_kernels(program, directory, None).splitlines()
        == [str(directory / "__init__.py")] * 2
    )


@needs_kernels
def test_export_is_self_contained_and_matches_package(directory, other_site, tmp_path, device):
    function_source = """
        def run_operators(native, flashrt, x):
            packed, scales = flashrt.rms_norm_fp4_sfa_fp16(x)
            weight = native.quantize_weight(x, "nvfp4")
            return packed, native.linear(native.QuantizedTensor(packed, scales, "nvfp4"), weight)
    """
    x = torch.randn(64, 1024, device=device).half()
    names = {}
    exec(textwrap.dedent(function_source), names)
    torch.save((x, names["run_operators"](bitlane, bitlane.flashrt, x)), tmp_path / "expected.pt")
    program = f"""{function_source}
        import sys
        ops = load()
        x, expected = torch.load({str(tmp_path / "expected.pt")!r})
        compiled = torch.compile(run_operators, fullgraph=True, backend="aot_eager")
        for function in run_operators, compiled:
            assert all(map(torch.equal, function(ops, ops, x), expected))
        assert not hasattr(ops, "missing")
        assert ops.cli.main(["info"]) == 0
        assert "bitlane" not in sys.modules
        print(*ops.__all__)
    """
    exported = run_with_kernels(program, directory, other_site).splitlines()[-1].split()
    assert exported == sorted(bitlane.__all__ + bitlane.flashrt.__all__)


@needs_kernels
@pytest.mark.parametrize(
    "import_statements", ["import bitlane; ops = load()", "ops = load(); import bitlane"]
)
def test_export_reuses_identical_installed_package(import_statements, directory, tmp_path):
    program = f"""
        {import_statements}
        assert load() is ops is load({str(export_kernels_directory(tmp_path))!r})
        assert ops.QuantizedTensor is bitlane.QuantizedTensor
        print(ops.rms_norm(torch.ones(1, 16).half()).sum().item())
    """
    assert run_with_kernels(program, directory, PACKAGE.parent) == "16.0\n"


@needs_kernels
@pytest.mark.parametrize(
    ("first_import", "second_import"),
    [("load()", "__import__('bitlane')"), ("__import__('bitlane')", "load()")],
)
def test_second_build_is_rejected_and_first_still_works(
    first_import, second_import, directory, other_site
):
    program = f"""
        ops = {first_import}
        with pytest.raises(ImportError, match="one copy of bitlane") as error:
            {second_import}
        assert ops.rms_norm(torch.ones(1, 16).half()).sum() == 16
        print(error.value)
    """
    message = run_with_kernels(program, directory, other_site)
    assert str(directory) in message
    assert str(other_site) in message


def test_previous_export_is_replaced(other_site, tmp_path):
    run_python("-m", "bitlane", "kernels", site=other_site, cwd=tmp_path)
    (previous_directory,) = (tmp_path / "build").iterdir()
    previous_id = json.loads((previous_directory / "metadata.json").read_text())["id"]
    directory = export_kernels_directory(tmp_path / "build")
    assert (directory / "bitlane/ops/norms.py").read_text() == (
        PACKAGE / "ops/norms.py"
    ).read_text()
    assert json.loads((directory / "metadata.json").read_text())["id"] != previous_id


@pytest.mark.parametrize("name", ["notes.txt", "bitlane/ops/norms.py", "metadata.json"])
def test_modified_export_is_not_overwritten(name, tmp_path, capsys):
    (export_kernels_directory(tmp_path) / name).write_text("User data")
    before = get_modification_times(tmp_path)
    assert cli.main(["kernels", "--out", str(tmp_path)]) == 1
    assert "is not as this command wrote it" in capsys.readouterr().err
    assert get_modification_times(tmp_path) == before


def test_export_into_package_is_rejected(capsys):
    assert cli.main(["kernels", "--out", str(PACKAGE / "build")]) == 1
    assert "--out must" in capsys.readouterr().err
    assert not (PACKAGE / "build").exists()


# The CMake package


def configure_project(source, build, *settings):
    run_command(
        "cmake", "-S", source, "-B", build, "-G", "Ninja", *(f"-D{setting}" for setting in settings)
    )


def build_project(source, prefix):
    configure_project(source, source / "build", f"CMAKE_PREFIX_PATH={prefix}")
    run_command("cmake", "--build", source / "build")
    return source / "build"


def build_examples(prefix, directory):
    return build_project(shutil.copytree(ROOT / "examples/cpp", directory / "examples"), prefix)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The build directory of the C++ examples, linked against a copy of the Python package."""
    directory = tmp_path_factory.mktemp("cpp")
    return build_examples(shutil.copytree(PACKAGE, directory / "site packages/bitlane"), directory)


@needs_cmake
def test_cpu_example(examples):
    assert "all 2048 values are correct" in run_command(examples / "cpu_producer")


@needs_cmake
@pytest.mark.gpu("producers", "packed_gemm")
def test_gpu_example(examples):
    assert "NVFP4 linear on the GPU" in run_command(examples / "gpu_linear")


@needs_cmake
@pytest.mark.skipif(BACKEND == "cpu", reason="needs a build with CUDA")
def test_gpu_example_skips_without_gpu(examples):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert run_command(examples / "gpu_linear", expected_status=77, env=environment).startswith(
        "Skipped: "
    )


@needs_cmake
def test_installed_headers_are_self_contained(tmp_path):
    headers = get_modification_times(PACKAGE / "include")
    assert {"bitlane/gemm.h", "bitlane/formats/fp4.h"} <= set(headers)
    for index, header in enumerate(headers):
        (tmp_path / f"{index}.cpp").write_text(f"#include <{header}>\n")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 4.4)
        project(headers LANGUAGES CXX)
        find_package(bitlane 99 QUIET)
        if(bitlane_FOUND)
          message(FATAL_ERROR "The version was not checked")
        endif()
        find_package(bitlane {bitlane.__version__} EXACT REQUIRED)
        file(GLOB sources *.cpp)
        add_library(headers OBJECT ${{sources}})
        target_link_libraries(headers PRIVATE bitlane::bitlane)
    """)
    assert len(list(build_project(tmp_path, PACKAGE).rglob("*.cpp.o"))) == len(headers)


@needs_cmake
def test_library_installs_without_python(tmp_path):
    """Configures a build without Python, and copies in the existing library to avoid compiling."""
    build, original_prefix = tmp_path / "build", tmp_path / "first"
    settings = ["BITLANE_PYTHON=OFF", "BITLANE_TESTS=OFF", "BITLANE_ARCHS=cpu"]
    settings += ["BITLANE_STAND_IN=0", "CMAKE_INSTALL_LIBDIR=lib"]
    settings += ["CMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    configure_project(ROOT, build, *settings)
    (build / "bin").mkdir(exist_ok=True)
    shutil.copy(PACKAGE / "lib/libbitlane.so", build / "bin")
    run_command("cmake", "--install", build, "--prefix", original_prefix)
    shutil.rmtree(build)
    prefix = original_prefix.rename(tmp_path / "moved")

    other_files = [
        name
        for name in get_modification_times(prefix)
        if not name.startswith(("include/", "lib/cmake/"))
    ]
    assert other_files == ["lib/libbitlane.so"]
    assert "values are correct" in run_command(build_examples(prefix, tmp_path) / "cpu_producer")
