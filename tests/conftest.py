import os

import hypothesis
import pytest
import torch

from bitlane import UnsupportedProblemError, variants

# huggingface_hub passes this timeout to poll(), which overflows beyond 24 days.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 60 * 60))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        for family in marker.args or variants.list_families():
            if reason := variants.obstacle(family):
                pytest.skip(f"needs a GPU: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a `may_be_unsupported` test that raises UnsupportedProblemError.

    Only a forced variant raises it, and the same test also runs with the heuristic's variant.
    """
    try:
        return (yield)
    except UnsupportedProblemError as error:
        if not item.get_closest_marker("may_be_unsupported"):
            raise
        pytest.skip(f"the forced {error}")


@pytest.fixture(autouse=True)
def manual_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def release_cached_memory():
    """Empties PyTorch's CUDA cache above 1 GiB, so that other test processes can use the memory."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in variants.KERNEL_SETS)]
)
def kernel_set_device(request):
    """Yields a device, like `device`, with the GPU parametrized over every kernel set."""
    with variants.kernels("auto" if request.param == "cpu" else request.param):
        yield "cpu" if request.param == "cpu" else "cuda"


def make_variant_fixture(family):
    """Returns a device fixture: CPU, GPU with the heuristic, and GPU with each variant forced."""
    gpu_mark = pytest.mark.gpu(family)
    forced_marks = (
        [gpu_mark, pytest.mark.may_be_unsupported]
        if family in ("grouped_gemm", "packed_gemm")
        else gpu_mark
    )
    params = [pytest.param(("cpu", None), id="cpu")]
    params += [pytest.param(("cuda", None), id="cuda", marks=gpu_mark)]
    params += [
        pytest.param(("cuda", variant.number), id=f"cuda-{variant.number:02}", marks=forced_marks)
        for variant in variants.list_variants(family)
    ]

    @pytest.fixture(params=params)
    def variant_device(request):
        device, variant_number = request.param
        if variant_number is not None and variants.list_variants(family)[
            variant_number
        ] not in variants.list_supported_variants(family):
            pytest.skip("this GPU cannot run the variant")
        with variants.forced(family, variant_number):
            yield device

    return variant_device


gemm_device = make_variant_fixture("grouped_gemm")
mixed_input_device = make_variant_fixture("packed_gemm")
dense_device = make_variant_fixture("gemm")
conv_device = make_variant_fixture("conv")
moe_device = make_variant_fixture("moe")
producer_device = make_variant_fixture("producers")
