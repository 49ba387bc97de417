"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from lmbucket import train

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .*-->\n)?```python\n((?s:.*?))```")


def examples(page):
    return [code for skipped, code in EXAMPLE.findall(page.read_text("utf-8")) if not skipped]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The samples, and the model that docs/training.md trains first."""
    folder = tmp_path_factory.mktemp("checkout")
    samples = shutil.copytree(ROOT / "data", folder / "data") / "samples"
    texts = {split: samples / f"{split}.txt" for split in ("train", "valid")}
    train(out=folder / "runs" / "sample", hidden=64, batch_size=8, **texts)
    return folder


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, checkout, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(checkout, tmp_path / "copy"))
    names = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
