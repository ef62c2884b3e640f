"""Checks of the kernels' SASS. No GPU is needed."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from bitlane import variants
from bitlane._ops import LIBRARY_DIR

LIBRARY = LIBRARY_DIR / "libbitlane.so"
# Where a build with an older CUTLASS leaves Blackwell's native GEMMs.
UNSHIPPED = Path(__file__).parents[2] / "build/cmake/bin/libunshipped_gemms.a"
WHEEL_TOOL_DIRECTORY = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
CUOBJDUMP = shutil.which("cuobjdump", path=WHEEL_TOOL_DIRECTORY) or shutil.which("cuobjdump")
TARGETS = {80: "80", 89: "89", 90: "90a", 100: "100f", 110: "110f", 120: "120f"}
GEMM_KERNEL_PATTERN = "grouped_gemm_kernel|multistage_gemm_kernel"
FAMILY_PATTERNS = [
    "DefaultBlockwiseGemm",
    "DefaultMixedInputGemm",
    "MatrixOperands",
    "ImplicitOperands",
]


def run_cuobjdump(binary, architecture, *options):
    if not CUOBJDUMP:
        pytest.skip("needs cuobjdump")
    if os.environ.get("BITLANE_QUICK_COMPILE") == "ON":
        pytest.skip("needs a fully optimized build")
    command = [CUOBJDUMP, *options, "-arch", f"sm_{TARGETS[architecture]}", binary]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def get_opcodes_by_kernel(binary, architecture):
    """Maps each kernel's name to its distinct opcodes, joined into one string."""
    listing = run_cuobjdump(binary, architecture, "--dump-sass")
    parts = (part.split("\n", 1) for part in listing.split("Function : ")[1:])
    return {name: " ".join(set(re.findall(r" [A-Z][\w.]{3,}", code))) for name, code in parts}


def skip_unless_built(architecture):
    if architecture not in variants.get_built_architectures():
        pytest.skip(f"needs a build with {architecture} in BITLANE_ARCHS")


@pytest.fixture(scope="module", params=TARGETS)
def built(request):
    skip_unless_built(request.param)
    return request.param, get_opcodes_by_kernel(LIBRARY, request.param)


def assert_all_use(kernels, pattern, *instructions):
    matches = {name: used for name, used in kernels.items() if re.search(pattern, name)}
    assert matches, f"no kernel matches {pattern}"
    for name, used in matches.items():
        for instruction in instructions:
            assert re.search(instruction, used), f"{name} has no {instruction}"


def test_portable_gemms_use_mma_and_cp_async(built):
    architecture, kernels = built
    for family_pattern in FAMILY_PATTERNS:
        # Where the tensor cores take no FP8 from mma.sync, the compiler widens it.
        in_fp8 = architecture in (89, 120) and family_pattern == "DefaultBlockwiseGemm"
        pattern = (
            f"{family_pattern}.*Sm80" if family_pattern.startswith("Default") else family_pattern
        )
        assert_all_use(kernels, pattern, " QMMA" if in_fp8 else " HMMA", " LDSM", " LDGSTS")


def test_architecture_specific_instructions(built):
    architecture, kernels = built
    if architecture == 90:
        assert_all_use(kernels, "DefaultBlockwiseGemm.*Sm90|device_kernel", " QGMMA", " UTMALDG")
        assert_all_use(kernels, "DefaultMixedInputGemm.*Sm90", " HGMMA", " UTMALDG")
    elif architecture >= 100:
        for writer in ("elementwise_kernel", "row_kernel", "channel_kernel.*Lb0", "EpilogueKindE2"):
            assert_all_use(kernels, writer, r" F2FP\.SATFINITE\.E2M1")
    else:
        assert not any("E2M1" in used or "GMMA" in used for used in kernels.values())


@pytest.mark.parametrize(
    ("architecture", "fp8", "nvfp4"),
    [
        (100, " UTCQMMA", r" UTCOMMA\S*\.4X"),
        (110, " UTCQMMA", r" UTCOMMA\S*\.4X"),
        (120, " QMMA", r" OMMA\.SF\S*UE4M3"),
    ],
)
def test_native_blackwell_gemms_use_tensor_cores(architecture, fp8, nvfp4):
    binary = UNSHIPPED
    if all(variant.is_built for variant in variants.list_variants("packed_gemm")):
        skip_unless_built(architecture)
        binary = LIBRARY
    elif architecture == 110 or not UNSHIPPED.exists():
        pytest.skip("needs the C++ tests and a Blackwell in BITLANE_ARCHS, or a newer CUTLASS")
    kernels = get_opcodes_by_kernel(binary, architecture)
    assert_all_use(kernels, "device_kernel.*GroupProblemShape", fp8, " UTMALDG")
    assert_all_use(kernels, "device_kernel.*BlockScaled", nvfp4, " UTMALDG")


@pytest.mark.parametrize("architecture", [80, 89])
def test_no_gemm_spills_on_ampere_or_ada(architecture):
    skip_unless_built(architecture)
    listing = run_cuobjdump(LIBRARY, architecture, "--dump-resource-usage")
    stacks = dict(
        re.findall(rf" Function (\S*(?:{GEMM_KERNEL_PATTERN})\S*):\n.* STACK:(\d+)", listing)
    )
    assert all(any(family_pattern in name for name in stacks) for family_pattern in FAMILY_PATTERNS)
    assert [name for name, size in stacks.items() if size != "0"] == []
