"""`fit(out=...)`: exact resume, and a model that needs none of the user's code."""

import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lmbucket import (
    BucketingModule,
    BucketSentenceIter,
    LmbucketError,
    MultiTaskIter,
    RandomizedBatchSampler,
    WindowIter,
    load_model,
    train,
)
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights
from tests.training.module import blocks
from tests.training.module.blocks import Hybrid, lstm_states, nn, plain, rnn

ROOT = Path(__file__).parents[3]
TEXT = ROOT / "tests" / "fixtures" / "run-v1" / "text.txt"
SAMPLE = ROOT / "data" / "samples" / "valid.txt"
pytestmark = pytest.mark.usefixtures("no_report")


class Stop(Exception):
    pass


def text(**options):
    return BucketSentenceIter.from_corpus(SAMPLE, 4, **{"num_buckets": 3} | options)


WORDS = text().vocab_size
IDS = [np.random.default_rng(n).integers(1, 10, 2 + n % 7).tolist() for n in range(30)]


def dropping(rate=0.3):
    def body(self, F, flow):
        return self.decoder(self.drop(flow + self.rnn(self.drop(flow))))

    return Hybrid(body, WORDS, rnn=rnn.LSTM(8, 2, dropout=rate), drop=nn.Dropout(rate))


def two_heads():
    body = nn.HybridSequential()
    body.add(nn.Embedding(10, 8), nn.Dropout(0.2), rnn.GRU(8))
    heads = {name: nn.HybridSequential() for name in "ab"}
    for head, width in zip(heads.values(), (10, 2), strict=True):
        head.add(body, nn.Dense(width, flatten=False))
    return heads


def two_tasks():
    tags = [[word % 2 for word in ids] for ids in IDS]
    tasks = {"a": {}, "b": {"labels": tags}}
    own = {n: BucketSentenceIter.from_sentences(IDS, 4, [4, 8], **o) for n, o in tasks.items()}
    return MultiTaskIter(own, RandomizedBatchSampler({"a": 1, "b": 2}), steps_per_epoch=7)


def stock_iterator(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    return mx.rnn.BucketSentenceIter(IDS, 4, [4, 8], invalid_label=0, layout="TN")


def falling():
    return {"momentum": 0.9, "lr_scheduler": mx.lr_scheduler.FactorScheduler(3, 0.7)}


# The block, the data, the module's options, and a function that gives fit's.
RUNS = {
    "adam": (dropping, text, {}, lambda: {"eval_metric": ["acc", "ce"]}),
    "momentum": (dropping, text, {}, lambda: {"optimizer": "sgd", "optimizer_params": falling()}),
    "nadam, stock": (dropping, text, {"kernels": False}, lambda: {"optimizer": "nadam"}),
    "windows": (
        lambda: blocks.WordModel(WORDS, 0.3),
        lambda: WindowIter.from_corpus(SAMPLE, 4, 9, init_states=lstm_states(2)),
        {"ctx": "cpu:0,cpu:1"},
        dict,
    ),
    "tasks": (two_heads, two_tasks, {}, dict),
    "mxnet's iterator": (dropping, stock_iterator, {}, dict),
}


def fit(out, name="adam", stop=None, block=None, data=None, **more):
    make_block, make_data, options, settings = RUNS[name]
    module, data = BucketingModule(block or make_block(), **options), data or make_data()

    def callback(place):
        if module.steps == stop:
            raise Stop
        if module.steps == 4 and name == "adam":
            module.trainer.set_learning_rate(0.02)

    kept = {"out": out, "checkpoint_every": 2} if out else {}
    settings = {"num_epoch": 3, "clip": 0.5, "batch_end_callback": callback} | settings() | more
    return module, module.fit(data, data, **kept, **settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_fit_goes_on_with_a_fresh_block_bit_for_bit(name, tmp_path):
    unbroken, history = fit(None, name)
    epoch = unbroken.steps // 3
    for stop in (3, epoch + 1, 2 * epoch, 3 * epoch):
        with pytest.raises(Stop):
            fit(tmp_path, name, stop)
    for _ in range(2):
        resumed, found = fit(tmp_path, name, stop=1)  # which would stop a run that began again
        np.testing.assert_equal(get_weights(resumed.block), get_weights(unbroken.block))
        assert [each["nll"] for each in found] == [each["nll"] for each in history]
        assert found[-1].keys() == history[-1].keys()
    if name == "adam":
        assert found[1] == pytest.approx(history[1], rel=1e-6)


def test_a_killed_process_resumes_and_a_finished_run_can_be_lengthened(tmp_path):
    script = f"""
import os, signal
from tests.training.module.test_kept_fit import *
def kill(place):
    if (place.epoch, place.nbatch) == (1, 2):
        os.kill(os.getpid(), signal.SIGKILL)
fit({str(tmp_path)!r}, "momentum", batch_end_callback=kill)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    fit(tmp_path, "momentum", stop=1, num_epoch=2)
    np.testing.assert_equal(
        *(get_weights(fit(out, "momentum")[0].block) for out in (tmp_path, None))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"block": dropping(0.1)}, "another block: network.graph"),
        (lambda: {"block": Hybrid(plain, WORDS, rnn=rnn.GRU(8))}, "another block"),
        (lambda: {"data": text(seed=1)}, "training data.seed was 0"),
        (lambda: {"optimizer_params": {"learning_rate": 0.5}}, "optimizer.lr was 0.001"),
        (lambda: {"block": blocks.Untraceable(WORDS)}, "another block"),
    ],
)
def test_another_runs_folder_is_refused_and_left_alone(change, message, tmp_path):
    fit(tmp_path, num_epoch=1)
    before = contents(tmp_path)
    with pytest.raises(LmbucketError, match=message):
        fit(tmp_path, **change())
    assert contents(tmp_path) == before


def test_an_iterator_that_cannot_repeat_its_batches_is_refused(tmp_path):
    fit(tmp_path, "mxnet's iterator", num_epoch=1)
    before = contents(tmp_path)
    with pytest.raises(LmbucketError, match="other batches"):
        fit(tmp_path, "mxnet's iterator", data=stock_iterator(1))
    assert contents(tmp_path) == before


def test_fit_and_train_keep_out_of_each_others_folders(tmp_path):
    train(train=TEXT, out=tmp_path / "a", hidden=4, max_steps=1)
    fit(tmp_path / "b", num_epoch=1)
    with pytest.raises(LmbucketError, match="run of an lmbucket command"):
        fit(tmp_path / "a")
    with pytest.raises(LmbucketError, match=r"run of BucketingModule\.fit"):
        train(train=TEXT, out=tmp_path / "b")
    with pytest.raises(LmbucketError, match="block of your own"):
        train(train=TEXT, out=tmp_path / "c", init=tmp_path / "b")


def fixed_rows(self, F, flow):
    return self.decoder(self.rnn(flow, self.rnn.begin_state(4, func=F.zeros))[0])


STORED = {
    "residual": (dropping, text),
    "batch-major": (
        lambda: Hybrid(plain, WORDS, rnn=rnn.GRU(8, layout="NTC")),
        lambda: text(layout="NT", dtype="float32"),
    ),
    "batch norm": (
        lambda: Hybrid(blocks.residual, WORDS, tied=True, rnn=rnn.GRU(8), norm=nn.BatchNorm(2)),
        text,
    ),
    "log softmax": (lambda: Hybrid(lambda s, F, x: s.decoder(x).log_softmax(), WORDS), text),
    "fixed rows": (lambda: Hybrid(fixed_rows, WORDS, rnn=rnn.GRU(8)), text),
    "unrolled": (lambda: blocks.Unrolled(WORDS), lambda: text(init_states=[("h", (4, 8))])),
    "stream": (
        lambda: blocks.WordModel(WORDS),
        lambda: WindowIter.from_corpus(SAMPLE, 1, 50, init_states=lstm_states(2, 1)),
    ),
}


def stored(folder, block, data, **options):
    module = BucketingModule(block, **options)
    module.fit(data, out=folder, initializer=mx.init.Normal(0.5))
    return module


@pytest.mark.parametrize("name", STORED)
def test_the_stored_graph_scores_steps_and_writes_as_the_block_does(name, tmp_path, cli):
    block, data = (make() for make in STORED[name])
    stored(tmp_path, block, data)
    expected = BucketingModule(block, kernels=False).score(data)
    found = json.loads(cli("eval", tmp_path, SAMPLE, "--json").out)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)

    model = load_model(tmp_path)
    sentence = SAMPLE.read_text().splitlines()[0]
    scorer, total = model.scorer(), 0.0
    logprobs, state = scorer.start(1)
    for word in [*model.tokenizer.encode(sentence), model.tokenizer.vocabulary.eos_id]:
        total += logprobs[0, word]
        logprobs, state = scorer.step(scorer.select(state, [0]), [word])
    assert total == pytest.approx(model.score([sentence, "the"])[0].logprob, rel=1e-5)
    assert model.score("the " * 300).tokens == 301
    assert model.generate("the", beam=2, max_length=4)[0].startswith("the")
    assert model.rescore({"a": [(sentence, 0.0), (sentence * 3, 0.0)]}).best[0].text == sentence


def test_symbol_export_and_the_parameters_file_give_the_blocks_logits(tmp_path):
    make = STORED["batch norm"][0]
    block, fresh, ids = stored(tmp_path / "run", make(), text()).block, make(), mx.nd.ones((3, 2))
    graph, weights, *_ = load_model(tmp_path / "run").export(tmp_path / "own", "symbol")
    fresh.load_parameters(str(tmp_path / "run" / "block.params"))
    block.export(str(tmp_path / "gluon"))
    others = [fresh, mx.gluon.SymbolBlock.imports(str(graph), ["data"], str(weights))]
    paths = [str(tmp_path / f"gluon-{end}") for end in ("symbol.json", "0000.params")]
    for other in [*others, mx.gluon.SymbolBlock.imports(paths[0], ["data"], paths[1])]:
        np.testing.assert_allclose(other(ids).asnumpy(), block(ids).asnumpy(), atol=1e-5)


def test_a_block_that_looks_ahead_is_refused(tmp_path):
    stored(tmp_path, Hybrid(plain, WORDS, rnn=rnn.LSTM(4, bidirectional=True)), text())
    model = load_model(tmp_path)
    for use in (model.generate, lambda: model.score("the sun"), lambda: model.evaluate(SAMPLE)):
        with pytest.raises(LmbucketError, match="looks ahead"):
            use()


def test_what_a_folder_cannot_do_is_said(tmp_path, cli):
    stored(tmp_path / "ids", dropping(), BucketSentenceIter.from_sentences(IDS, 4))
    stored(tmp_path / "python", blocks.Untraceable(WORDS), text(), kernels=False)
    stored(tmp_path / "cells", *(make() for make in STORED["unrolled"]))
    assert "had no tokenizer" in cli("eval", tmp_path / "ids", SAMPLE).err
    assert "no attribute 'shape'" in cli("score", tmp_path / "python", SAMPLE).err
    for form, reason in {"symbol": "each bucket's length", "onnx": "--format symbol"}.items():
        assert (
            reason
            in cli("export", tmp_path / "cells", "--out", tmp_path / "x", "--format", form).err
        )


def test_the_folder_has_the_progress_and_the_report(tmp_path, monkeypatch):
    monkeypatch.undo()
    module, history = fit(tmp_path, "tasks")
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert records[-1]["valid"]["b"]["nll"] == history[-1]["valid_tasks"]["b"]["nll"]
    assert json.loads((tmp_path / "run.json").read_text())["result"]["steps"] == module.steps == 21
    page = (tmp_path / "report.html").read_text()
    assert "Tasks drawn" in page and "RNN of a.0.2.l0_i2h_weight" in page


def test_a_version_1_folder_scores_as_it_did_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "own-v1", tmp_path / "run")
    assert load_model(folder).evaluate(TEXT)["nll"] == pytest.approx(94.64765, rel=1e-5)
    assert [epoch["nll"] for epoch in version_1_fit(folder)] == pytest.approx(
        [94.5679, 94.807], rel=1e-4
    )


def version_1_fit(out, **options):
    data = BucketSentenceIter.from_corpus(TEXT, 2, [12])
    block = Hybrid(plain, data.vocab_size, rnn=rnn.GRU(2, 2, dropout=0.5))
    module = BucketingModule(block)
    return module.fit(data, num_epoch=2, out=out, checkpoint_every=2, **options)


def test_a_version_1_fit_that_was_paused_between_two_windows_goes_on_from_its_states(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "own-windows-v1", tmp_path / "run")
    assert [epoch["nll"] for epoch in windows_fit(folder, 1)] == pytest.approx(
        [102.49215, 101.41208], rel=1e-5
    )


def windows_fit(out, stop):
    data = WindowIter.from_corpus(TEXT, 2, 3, init_states=[("h", (1, 2, 2))])
    block = Hybrid(blocks.with_states, data.vocab_size, rnn=rnn.GRU(2))
    module = BucketingModule(block, "cpu:0,cpu:1")

    def callback(_):
        if module.steps == stop:
            raise Stop

    options = {"initializer": mx.init.Normal(1), "batch_end_callback": callback}
    return module.fit(data, num_epoch=2, optimizer="sgd", out=out, checkpoint_every=3, **options)


def wrapped_cell_fit(out, stop):
    def body(self, F, flow):
        return self.decoder(self.cell.unroll(12, flow, None, "TNC", merge_outputs=True)[0])

    data = BucketSentenceIter.from_corpus(TEXT, 2, [12])
    module = BucketingModule(Hybrid(body, data.vocab_size, cell=rnn.ResidualCell(rnn.RNNCell(8))))

    def callback(_):
        if module.steps == stop:
            raise Stop

    options = {"initializer": mx.init.Normal(1), "batch_end_callback": callback}
    return module.fit(data, num_epoch=2, out=out, checkpoint_every=2, **options)


def test_a_paused_fit_that_has_gluons_names_for_a_wrapped_cell_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "own-wrapped-v1", tmp_path / "run")
    rnn.RNNCell(1)  # so that Gluon's count of them is not the folder's
    assert [epoch["nll"] for epoch in wrapped_cell_fit(folder, 1)] == pytest.approx(
        [229.7308, 226.7386], rel=1e-5
    )
    assert load_model(folder).evaluate(TEXT)["tokens"] == 35
