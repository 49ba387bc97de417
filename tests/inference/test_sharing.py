"""One loaded model in several threads, and after a fork."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lmbucket import LoadedModel, load_model
from lmbucket.models.folder import Model, save_model
from tests.inference.models import KINDS, random_model
from tests.models.outside import EchoConfig, EchoLM
from tests.training.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
STORED = ["own-v1", "gpt2-hub", "distilbert-hub", "xlm-roberta-hub"]
TEXTS = [
    " ".join(np.random.default_rng(n).choice([*"abcdef", "the"], n % 9 + 1)) for n in range(40)
]


def loaded(name):
    if name == "echo":
        block = EchoLM(EchoConfig(10))
        block.initialize_weights(0, [LoadedModel(random_model()).ctx])
        return LoadedModel(Model(block, random_model().tokenizer))
    return LoadedModel(random_model(name)) if name in KINDS else load_model(FIXTURES / name)


@pytest.mark.parametrize("name", ["lstm", "awd", "big_rnn", "gpt", "bert", "echo", *STORED])
def test_threads_get_the_answers_of_one(name):
    model = loaded(name)

    def work(text):
        found = [model.score([text, text + " a"]), model.rescore({0: [(text, 0), ("a", 0)]}).lists]
        if "bert" in name:
            return [*found, model.score(text, pll="word-l2r"), model.fill_mask(text + " [MASK]")]
        if "gpt" in name:
            found.append(model.score(text, stride=3))
        return [*found, model.generate(text, max_length=3)]

    expected, before = list(map(work, TEXTS)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, TEXTS)) == expected
    finally:
        sys.setswitchinterval(before)


FORKING = """
import multiprocessing, sys, threading
import lmbucket
models = [lmbucket.load_model(name) for name in sys.argv[1:]]
models[0].block  # its weights are then copied at each call, which starts OpenMP's threads
def work(text):
    return [model.score([text, "the a"] * 40) for model in models]
texts, stop = ["a b", "the c d", "e"], threading.Event()
expected = list(map(work, texts))
def keep_busy():
    while not stop.is_set():
        work("a a a")
(busy := threading.Thread(target=keep_busy)).start()
try:
    for _ in range(2):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(work, texts).get(40) == expected
finally:
    stop.set()
"""


def test_a_pool_that_is_forked_after_scoring_scores_too(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    save_model(tmp_path / "lstm", random_model(embed=30_000, hidden=4, layers=1))
    folders = [tmp_path / "lstm", *(FIXTURES / name for name in STORED)]
    subprocess.run([sys.executable, "-c", FORKING, *folders], check=True, timeout=150)
