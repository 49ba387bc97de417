"""Whole texts under real weights, against transformers and minicons."""

import json
import os
import subprocess
import sys
from itertools import islice

import pytest

from lmbucket import load_model
from tests import text_reference

pytestmark = pytest.mark.hub
DOCUMENTS = [
    "Tides\n\nMonday: 7:00\nTuesday: 7:50\n",
    "def half(n):\n    return n / 2",
    " a\r\n\tb ",
]
SENTENCES = ["The keys to the cabin are", "After the doctor left, the room turned very dark."]
MASKED = ["the  sun\tis warm", "It ends.\n\nIt begins."]


def reference(**asked):
    path = os.environ.get("LMBUCKET_TRANSFORMERS") or pytest.skip("run `make test-hub`")
    asked = json.dumps({"documents": [], "sentences": [], "masked": []} | asked)
    command, environment = [sys.executable, text_reference.__file__], {"PYTHONPATH": path}
    output = subprocess.check_output(command, input=asked, env=os.environ | environment, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def distilgpt2():
    return load_model(f"hf:{text_reference.GPT}")


def test_documents_words_and_masked_texts(distilgpt2):
    expected = reference(documents=DOCUMENTS, sentences=SENTENCES, masked=MASKED)
    found = [score.logprob for score in distilgpt2.score(DOCUMENTS)]
    assert found == pytest.approx(expected["documents"], abs=2e-3)

    options = {"per_word": True, "trailing_spaces": True, "bits": True, "eos": False}
    for score, tokens in zip(
        distilgpt2.score(SENTENCES, **options), expected["sentences"], strict=True
    ):
        values = (value for _, value in tokens)
        sums = [sum(islice(values, word.tokens)) for word in score.per_word]
        assert [word.surprisal for word in score.per_word] == pytest.approx(sums, abs=2e-3)

    roberta = load_model(f"hf:{text_reference.ROBERTA}")
    found = [score.logprob for score in roberta.score(MASKED, pll="original")]
    assert found == pytest.approx(expected["masked"], abs=2e-3)


def test_a_file_is_read_in_sliding_windows(distilgpt2, corpora, write):
    text = (corpora / "wiki2.valid.txt").read_text()[:11_000]
    report = distilgpt2.evaluate(write("start.txt", text), unit="file")
    assert report["tokens"] > 2 * report["window"]
    assert -report["nll"] == pytest.approx(reference(documents=[text])["documents"][0], rel=1e-5)
