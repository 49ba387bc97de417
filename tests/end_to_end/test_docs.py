"""The manual's examples run, and its links lead somewhere."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pytest

from lmbucket import train

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .*-->\n)?```(python|sh)\n((?s:.*?))```")


def blocks(page):
    """Returns the language and the code of each example that is not marked as not run."""
    marked = EXAMPLE.findall(page.read_text("utf-8"))
    return [(language, code) for skipped, language, code in marked if not skipped]


def examples(page):
    return [code for language, code in blocks(page) if language == "python"]


def run_shell(code, cli, monkeypatch):
    """Runs lines of the form `[echo TEXT |] lmbucket ... [> FILE]` in this process.

    A real shell would load MXNet again for each line, and would carry out an installation that
    someone forgot to mark.
    """
    for line in code.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        piped = ""
        if words[0] == "echo" and "|" in words:
            pipe = words.index("|")
            piped = " ".join(words[1:pipe]) + "\n"
            words = words[pipe + 1 :]
        output = None
        if words[-2:-1] == [">"]:
            output = Path(words[-1])
            words = words[:-2]
        assert words[0] == "lmbucket", f"mark this block with <!-- not run: REASON -->: {line}"
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        outcome = cli(*words[1:])
        assert outcome.code == 0, f"{line}\n{outcome.err}"
        if output:
            output.write_text(outcome.out, "utf-8")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The samples, and the model that docs/training.md trains first."""
    folder = tmp_path_factory.mktemp("checkout")
    samples = shutil.copytree(ROOT / "data", folder / "data") / "samples"
    texts = {split: samples / f"{split}.txt" for split in ("train", "valid")}
    train(out=folder / "runs" / "sample", hidden=64, batch_size=8, **texts)
    return folder


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, checkout, cli, no_report, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(checkout, tmp_path / "copy"))
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "sh":
            run_shell(code, cli, monkeypatch)
        else:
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
