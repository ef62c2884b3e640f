"""`bitlane info`: prints the build, the GPU and the kernel variants."""

import os
import platform

import torch
from torch.utils import collect_env

from .. import __version__, variants


def describe_installation() -> str:
    """Returns the versions, GPU and settings that are needed to interpret a report."""
    built = ", ".join(f"SM{architecture}" for architecture in variants.get_built_architectures())
    build = f"{built} with CUTLASS {variants.get_cutlass_version()}" if built else "the CPU only"
    gpu = "none"
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties()
        gpu = (
            f"{properties.name}, SM{properties.major}{properties.minor}, "
            f"{properties.multi_processor_count} SMs, "
            f"driver {collect_env.get_nvidia_driver_version(collect_env.run)}"
        )
    return (
        f"bitlane {__version__}, built for {build}\n"
        f"PyTorch {torch.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}\n"
        f"GPU: {gpu}\n"
        f"BITLANE_KERNELS: {os.environ.get('BITLANE_KERNELS') or 'auto'}"
    )


def run() -> None:
    print(describe_installation())
    for family in variants.list_families():
        print(f"\n{family}: {variants.obstacle(family) or '* marks the variants for this GPU'}")
        supported = variants.list_supported_variants(family)
        for variant in variants.list_variants(family):
            mark = "*" if variant in supported else " "
            note = "" if variant.is_built else " (not built: requires CUTLASS 4.6 or later)"
            print(f"  {mark} {variant.number:02} {variant.reason}{note}")
