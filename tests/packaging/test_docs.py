"""Checks the manual's examples, links and coverage of the public API."""

import re
from pathlib import Path

import pytest

import bitlane

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("blogs/*.md"))]
QUICK_START_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_examples(page):
    """Returns the Python blocks of `page`, a path relative to the repository root."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(examples, **variables):
    """Runs `examples` in one namespace that starts with `variables`, and returns the namespace."""
    exec("\n".join(examples), variables)
    return variables


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_readme_quick_start_generates_answer():
    transformers = pytest.importorskip("transformers")
    quick_start = read_examples("README.md")[0]
    assert QUICK_START_MODEL in quick_start
    try:
        transformers.AutoModelForCausalLM.from_pretrained(QUICK_START_MODEL)
        transformers.AutoTokenizer.from_pretrained(QUICK_START_MODEL)
    except OSError:
        pytest.skip(f"{QUICK_START_MODEL} is not cached and cannot be downloaded")
    assert "Paris" in run_examples([quick_start])["answer"]


def test_readme_operator_example_runs(device):
    """Supplies the quick start's variables, so that this example needs no download."""
    imports = "import torch, bitlane"
    variables = run_examples([imports, *read_examples("README.md")[1:]], device=device)
    assert variables["y"].isfinite().all()


@pytest.mark.parametrize("name", ["api.md", "formats.md", "migrating.md", "models.md"])
def test_page_examples_run(name, tmp_path, monkeypatch):
    examples = read_examples(f"docs/{name}")
    if any("transformers import" in example for example in examples):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    assert run_examples(examples)["y"].isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_public_names_are_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("api.md", "models.md"))
    names = [*bitlane.__all__, *bitlane.nn.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
