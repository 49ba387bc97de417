"""Each example runs, and learns what it says it does."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from lmbucket import load_model

EXAMPLES = Path(__file__).parents[2] / "examples"
LEARNT = {
    "own_block": lambda names: names["perplexity"] < 0.2 * names["train"].vocab_size,
    "tagger": lambda names: names["accuracy"] > 0.95,
    "encoder_decoder": lambda names: names["accuracy"] > 0.9,
    "two_tasks": lambda names: (
        names["results"]["next"]["perplexity"] < 1.6 and names["results"]["step"]["loss"] < 0.05
    ),
}
SCRIPTS = sorted(set(EXAMPLES.glob("*.py")) - {EXAMPLES / "filter_with_dask.py"})


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    assert LEARNT[path.stem](runpy.run_path(str(path)))


@pytest.mark.slow
def test_a_dask_cluster_keeps_what_one_process_would(tmp_path):
    name = EXAMPLES.parent / "tests" / "fixtures" / "gpt2-hub"
    texts = [f"the {'wall ' * number}\n  then" for number in range(8)]
    records = [json.dumps({"id": number, "text": text}) for number, text in enumerate(texts)]
    for part in range(4):
        (tmp_path / f"{part}.jsonl").write_text("\n".join(records[2 * part : 2 * part + 2]))
    perplexities = [score.perplexity for score in load_model(name).score(texts)]
    limit = sum(sorted(perplexities)[3:5]) / 2
    command = [
        sys.executable,
        EXAMPLES / "filter_with_dask.py",
        name,
        "*.jsonl",
        str(limit),
        "kept",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    kept = "".join(path.read_text() for path in sorted((tmp_path / "kept").iterdir()))
    assert list(filter(None, kept.splitlines())) == [
        r for r, p in zip(records, perplexities, strict=True) if p < limit
    ]
