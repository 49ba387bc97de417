"""Stores, models and paused runs go from one NumPy to another, or are refused."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from lmbucket import BucketSentenceIter, load_model, pretrain, train
from lmbucket.batching.pairs.documents import DocumentRows, Documents
from lmbucket.batching.pairs.framing import truncate_input_sequence
from lmbucket.batching.state import USUAL_DRAWS
from lmbucket.compatibility import HAS_NUMPY_2
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.randomness import count_heads, draws_checksum

SAMPLES = Path(__file__).parents[2] / "data" / "samples"
TEXT, DOCUMENTS = str(SAMPLES / "train.txt"), str(SAMPLES / "documents.txt")
NUMPY_2 = Path(sys.prefix) / "numpy2"
TINY = {"hidden": 8, "batch_size": 25, "valid": TEXT}
pytestmark = pytest.mark.usefixtures("no_report")


def test_this_numpy_draws_what_the_first_release_drew():
    assert draws_checksum() == USUAL_DRAWS


def test_coins_fall_as_under_numpy_1():
    """The numbers are those of NumPy 1.23.5's `generator.binomial(tosses, 0.5)`."""
    generator, tosses = np.random.default_rng(1), np.arange(30_000) % 5000 * (np.arange(30_000) % 3)
    assert zlib.crc32(count_heads(generator, tosses)) == 503070489
    assert generator.integers(10**9) == 604662495


def test_long_texts_are_cut_where_they_were_under_numpy_1():
    """At these lengths and seeds, NumPy 2.5's own binomial gives other places."""
    tokens = list(range(1010))
    truncate_input_sequence(tokens, None, 10, seed=838)
    assert tokens[0] == 471
    documents = Documents(np.zeros(0), np.arange(20_001) * 1000, np.arange(0, 20_001, 100))
    rows = DocumentRows(documents, 16).draw(np.random.default_rng(0))
    assert zlib.crc32(rows.starts) == 2969478171


@pytest.fixture
def change_the_draws(monkeypatch):
    """A NumPy to come, which has another algorithm for one kind of draw."""

    def change(method):
        def other(self, *arguments, **options):
            return getattr(np.random.Generator, method)(self, *arguments, **options)[::-1]

        kind = type("Generator", (np.random.Generator,), {method: other})
        monkeypatch.setattr(np.random, "default_rng", lambda seed: kind(np.random.PCG64(seed)))
        draws_checksum.cache_clear()

    yield change
    draws_checksum.cache_clear()


@pytest.mark.parametrize("method", ["random", "integers", "permutation", "choice"])
def test_a_state_is_refused_by_a_numpy_that_draws_otherwise(change_the_draws, method):
    data = BucketSentenceIter.from_corpus(TEXT, 25)
    state = data.state_dict()
    change_the_draws(method)
    with pytest.raises(LmbucketError, match=r"other random numbers.*Install NumPy 2.5 or older"):
        data.load_state_dict(state)


def test_a_run_paused_under_other_draws_resumes_only_there(monkeypatch, tmp_path):
    with monkeypatch.context() as later:
        later.setattr("lmbucket.batching.state.draws_checksum", lambda: 1)
        later.setattr(np, "__version__", "3.1.0")
        train(train=TEXT, out=tmp_path, max_steps=2, **TINY)
        assert train(train=TEXT, out=tmp_path, max_steps=4, **TINY)["steps"] == 4
    with pytest.raises(LmbucketError, match=r"Install NumPy 3.1.0"):
        train(train=TEXT, out=tmp_path, max_steps=6, **TINY)


def under_numpy_2(program):
    script = f"import lmbucket, numpy; assert numpy.__version__ > '2'\n{program}"
    folders = os.pathsep.join([str(NUMPY_2), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": folders}, check=True
    )


@pytest.mark.skipif(
    HAS_NUMPY_2 or not NUMPY_2.exists(), reason="needs the two NumPys of `make test`"
)
def test_runs_go_to_numpy_2_and_back_and_end_as_if_unbroken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks = {name: {"train": DOCUMENTS} for name in ("masked_words", "next_sentence")}
    language = {"train": "store", "epochs": 1, **TINY}
    bert = {"tasks": tasks, "units": 16, "layers": 1, "batch_size": 8, "schedule": "constant"}
    pretrain(out="bert", max_steps=2, **bert)
    under_numpy_2(
        f"lmbucket.prepare({TEXT!r}, out='store')\n"
        f"lmbucket.train(out='lstm', max_steps=4, **{language})\n"
        f"lmbucket.pretrain(out='bert', max_steps=4, **{bert})\n"
    )
    for name, run, settings in ("lstm", train, language), ("bert", pretrain, bert):
        before = load_model(name).score("the sun").logprob
        for out in name, f"unbroken {name}":
            run(out=out, max_steps=6, **settings)
        moved = load_model(name).score("the sun").logprob
        assert before != moved == load_model(f"unbroken {name}").score("the sun").logprob


def test_a_store_keeps_the_largest_int32():
    """On NumPy 2, one more than that id wraps round, which chose too narrow a type."""
    assert Store.from_sentences([np.array([2**31 - 1], np.int32)]).tokens.tolist() == [2**31 - 1]
