"""Every command, architecture, iterator and loader on the strict stand-in for GPUs."""

import json
from itertools import islice, pairwise

import numpy as np
import pytest

import lmbucket
from lmbucket import LmbucketError, LoadedModel, backend, cuda, devices
from lmbucket.backend import mx
from lmbucket.models.folder import save_model
from lmbucket.training.learner import Learner
from lmbucket.training.parallel.supervisor import worker_contexts
from tests import stand_in
from tests.bert_support import NAMES, TOPIC
from tests.inference.models import KINDS, random_model
from tests.stand_in import FOREIGN
from tests.training.support import ROOT, SAMPLES, TEST, TINY, TRAIN, assert_same_run, flags, records

ONE, TWO = "cpu:1", "cpu:1,cpu:2"
GPT = {"model": "gpt", "hidden": 8}
RUNS = {
    "lstm": {"layers": 2},
    "stream": {"model": "gru", "context": "stream", "window": 5, "samples": 20},
    "awd": {"model": "awd", "accumulate": 2},
    "big_rnn": {"model": "big_rnn_lm_2048_512", "embed": 4, "network": {"projection": 4}},
    "gpt": GPT,
    "llama": {"model": "llama", "hidden": 8, "heads": 2, "kv_heads": 1},
    "gpt-stream": GPT | {"context": "stream", "window": 6, "optimizer": "sgd"},
}
ALL_TASKS = {
    "masked_words": {"train": SAMPLES / "documents.txt"},
    "next_sentence": {"train": SAMPLES / "documents.txt", "valid": SAMPLES / "documents.txt"},
    "relevance": {"train": SAMPLES / "relevance.tsv", "valid": SAMPLES / "relevance.tsv"},
    "ranking": {"train": SAMPLES / "ranking.jsonl"},
    "classification": {"train": SAMPLES / "reviews.csv", "valid": SAMPLES / "reviews-valid.csv"},
    "tagging": {"train": SAMPLES / "entities.conll", "valid": SAMPLES / "entities.conll"},
}


@pytest.fixture
def events(monkeypatch, no_report):
    return stand_in.install(monkeypatch)


@pytest.fixture
def steps(events, monkeypatch):
    """Gives the events from each step's start to the next one's."""
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: events.append("step") or step(*given))

    def split():
        starts = [at for at, event in enumerate(events) if event == "step"]
        return [events[a + 1 : b] for a, b in pairwise(starts)]

    return split


def assert_never_stalls(steps, devices):
    assert len(steps) > 3
    for own in steps:
        assert own.count("wait") <= 1
        if "wait" in own:  # only once every device has its work
            assert set(own[: own.index("wait")]) == set(FOREIGN[:devices])


def test_the_stand_in_is_strict(events):
    here, there = mx.nd.ones(2), mx.nd.ones(2, FOREIGN[0])
    dense = mx.gluon.nn.Dense(1, in_units=2)
    dense.initialize(ctx=FOREIGN[0])
    graph = mx.nd.CachedOp(mx.sym.var("a") + mx.sym.var("b"))
    for wrong in (
        lambda: here + there,
        lambda: graph(here, there),
        lambda: backend.numpy_view(there),
    ):
        with pytest.raises(AssertionError):
            wrong()
    events.clear()
    staged = [devices.upload(np.full((2, 3), n), FOREIGN[1], "int32") for n in range(9)]
    assert "wait" not in events
    assert [own.asnumpy().sum() for own in staged] == list(range(0, 54, 6))
    assert mx.nd.array([1], FOREIGN[0]).size and events.count("wait") == 10


@pytest.mark.parametrize("ctx", [pytest.param(ONE, marks=pytest.mark.slow), TWO])
@pytest.mark.parametrize("name", RUNS)
def test_a_step_waits_once_at_most_and_a_run_resumes(name, ctx, steps, tmp_path):
    run = TINY | RUNS[name] | {"ctx": ctx, "epochs": 1, "batch_size": 8, "log_every": 3}
    result = lmbucket.train(**run, out=tmp_path / "whole")
    assert result["kernels"] == "stock"
    assert_never_stalls(steps(), ctx.count("cpu"))
    lmbucket.train(**run, out=tmp_path / "paused", max_steps=4)
    lmbucket.train(**run, out=tmp_path / "paused")
    assert_same_run(tmp_path / "whole", tmp_path / "paused")


@pytest.mark.parametrize("name", ["lstm", "gpt-stream"])
def test_devices_learn_and_log_what_a_cpu_does(name, events, tmp_path):
    run = TINY | RUNS[name] | {"dropout": 0, "log_every": 2, "clip": 0.05, "lr": 0.01}
    for ctx in ("cpu", TWO):
        lmbucket.train(**run, ctx=ctx, out=tmp_path / ctx)
    assert_same_run(tmp_path / "cpu", tmp_path / TWO, 1e-4 if name == "lstm" else 1e-5)
    for ours, theirs in zip(
        *(records(tmp_path / ctx, "steps") for ctx in ("cpu", TWO)), strict=True
    ):
        assert ours["train"] == pytest.approx(theirs["train"], 1e-4)
        assert ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], 1e-3)


def test_divergence_on_a_device_is_caught_before_any_save(events, tmp_path):
    with pytest.raises(LmbucketError, match="diverged"):
        lmbucket.train(**TINY, ctx=ONE, optimizer="sgd", lr=1e30, clip=0, out=tmp_path / "run")
    assert not any(tmp_path.rglob("*.safetensors"))


def test_bert_on_four_tasks(steps, tmp_path):
    run = {"tasks": ALL_TASKS, "units": 8, "batch_size": 4, "dropout": 0, "sampler": "round_robin"}
    run |= {"steps_per_epoch": 8, "epochs": 1, "optimizer": "sgd"}
    ours = lmbucket.pretrain(**run, ctx=TWO, out=tmp_path / "devices")
    assert_never_stalls(steps(), 2)
    theirs = lmbucket.pretrain(**run, out=tmp_path / "cpu")
    for task, metrics in theirs["valid"].items():
        assert ours["valid"][task]["loss"] == pytest.approx(metrics["loss"], 1e-4)


@pytest.mark.parametrize("windows", [False, True])
def test_a_block_of_your_own(windows, steps, tmp_path):
    class Block(mx.gluon.HybridBlock):
        def __init__(self, words):
            super().__init__()
            self.embedding = mx.gluon.nn.Embedding(words, 6)
            self.rnn, self.out = mx.gluon.rnn.GRU(6), mx.gluon.nn.Dense(words, flatten=False)

        def hybrid_forward(self, F, ids, state):
            flow, (state,) = self.rnn(self.embedding(ids), [state])
            return self.out(flow), state

    options = {"init_states": [("state", (1, 8, 6))]}
    if windows:
        data = lmbucket.WindowIter.from_corpus(TRAIN, 8, 5, **options)
    else:
        data = lmbucket.BucketSentenceIter.from_corpus(TRAIN, 8, buckets=[30], **options)
    module = lmbucket.BucketingModule(Block(data.vocab_size), TWO)
    before = module.fit(data, clip=1.0, optimizer_params={"learning_rate": 0.02})[0]["perplexity"]
    assert_never_stalls(steps()[1:15], 2)  # the steps before and after these check the graph
    assert module.score(data)["perplexity"] < before
    assert next(iter(module.predict(data))) is not None


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_gives_the_cpus_answers(kind, events, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heads = {"trained_heads": ("masked_words", "relevance"), "classifiers": (TOPIC, NAMES)}
    heads = heads if "bert" in kind else {}
    save_model(tmp_path / "m", random_model(kind, **heads))
    (tmp_path / "t").write_text("a b c\nd e\n" + "a f " * 20)
    (tmp_path / "n").write_text("0 ||| a b ||| -1\n0 ||| a c d ||| -2\n")
    (tmp_path / "p.tsv").write_text("a b\tb a\n")
    commands = [
        "eval m t",
        "score m t --prefix b",
        "rescore m n --lm-weight 1",
        "select m t --keep 1",
        "pairs m p.tsv --no-header",
    ]
    if "bert" in kind:
        commands += ["fill-mask m [MASK]", "relevance m p.tsv --no-header"]
        commands += ["predict m t --task topic", "predict m t --task names"]
    else:
        commands += [
            "eval m t --cache 4 --cache-theta 0.5",
            "generate m --beam 3 --max-length 30",
            "generate m --count 2",
        ]

    def numbers(text):
        found = []
        shape = [
            json.loads(line, parse_float=lambda n: found.append(float(n)))
            for line in text.splitlines()
        ]
        return shape, found

    for command in commands:
        here, there = (cli(*command.split(), "--json", "--ctx", ctx) for ctx in ("cpu", ONE))
        assert there.code == 0, there.err
        (shape, expected), (other, found) = numbers(here.out), numbers(there.out)
        assert other == shape and found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert FOREIGN[0] in events
    for format in ("onnx", "symbol"):
        assert cli("export", "m", "--out", format, "--format", format, "--ctx", ONE).code == 0


def test_speed_and_a_stored_graph(events, cli):
    assert cli("speed", *flags(train=TRAIN, hidden=8, seconds=0.05, ctx=TWO)).code == 0
    outcome = cli("eval", ROOT / "tests" / "fixtures" / "own-v1", TEST, "--ctx", ONE)
    assert outcome.code == 2 and "scored on a CPU" in outcome.err


def arrays_in(value):
    if isinstance(value, mx.io.DataBatch):
        value = [value.data, value.label]
    if isinstance(value, dict | list | tuple):
        return [
            a
            for own in (value.values() if isinstance(value, dict) else value)
            for a in arrays_in(own)
        ]
    return [value] if isinstance(value, mx.nd.NDArray) else []


def test_iterators_and_loaders_serve_on_a_device_without_waiting(events, tmp_path):
    tokenizer = LoadedModel(random_model("bert")).tokenizer
    (documents,) = lmbucket.load_corpora([SAMPLES / "documents.txt"], tokenizer=tokenizer)
    masker = lmbucket.TokenMasker.from_tokenizer(tokenizer)
    for name in ("documents.txt", "relevance.tsv", "ranking.jsonl"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_bytes((SAMPLES / name).read_bytes())

    def sources(ctx):
        sentences = lmbucket.BucketSentenceIter.from_corpus(
            TRAIN, 4, ctx=ctx, init_states=[("h", (4, 2))]
        )
        windows = lmbucket.WindowIter.from_corpus(TRAIN, 4, 5, ctx=ctx)
        given = tokenizer, None, 32
        yield from (sentences, windows, lmbucket.DummyIter(windows))
        yield lmbucket.MultiTaskIter(
            {"a": sentences, "b": windows}, lmbucket.RoundRobinBatchSampler()
        )
        yield lmbucket.PairIter(
            lmbucket.DocumentPairStream(documents, masker, batch_size=2), ctx=ctx
        )
        yield lmbucket.MinibatchData(np.arange(20.0).reshape(10, 2), 3, ctx=ctx)
        yield lmbucket.DataLoader([{"src": [1, 2]}, {"src": [3]}], 2, ctx=ctx)
        yield lmbucket.QAFinetuningDataset(given[0], SAMPLES / "relevance.tsv", *given[1:], ctx=ctx)
        for kind, name in (
            ("QA", "relevance.tsv"),
            ("Ranking", "ranking.jsonl"),
            ("PreTraining", "documents.txt"),
        ):
            yield getattr(lmbucket, f"{kind}Dataset")(
                given[0], tmp_path / name, *given[1:], 0, ctx=ctx
            )
        yield [lmbucket.map_to_ndarray([1, 2], ctx=ctx)]

    for here, there in zip(sources("cpu"), sources(ONE), strict=True):
        events.clear()
        expected, found = (arrays_in(list(islice(iter(own), 3))) for own in (here, there))
        assert found and "wait" not in events, there
        for wanted, array in zip(expected, found, strict=True):
            assert array.context == FOREIGN[0] and np.array_equal(array.asnumpy(), wanted.asnumpy())
    masked, _ = masker.mask(mx.nd.array([[5, 6, 7]], FOREIGN[0]))
    assert masked.context == FOREIGN[0]


def test_each_worker_gets_gpus_of_its_own():
    assert worker_contexts("gpu:0, gpu:1", 2) == ["gpu:0", "gpu:1"]
    assert worker_contexts("gpu:0,gpu:1,gpu:2,gpu:3", 2) == ["gpu:0,gpu:1", "gpu:2,gpu:3"]
    assert worker_contexts("cpu:0,cpu:1", 2) == ["cpu:0,cpu:1"] * 2
    with pytest.raises(LmbucketError, match="3 workers cannot each"):
        worker_contexts("gpu:0,gpu:1", 3)


@pytest.mark.parametrize(
    ("card", "message"),
    [(None, "no such NVIDIA card"), ((9, 0), "capability 9.0"), ((3, 7), "5.0 to 8.9")],
)
def test_a_card_that_cannot_serve_is_named_in_a_line(card, message, monkeypatch, cli):
    monkeypatch.setattr(cuda, "compute_capability", lambda _: card)
    outcome = cli("speed", "--train", TRAIN, "--ctx", "gpu:0")
    assert outcome.code == 2 and message in outcome.err and outcome.err.count("\n") == 1
