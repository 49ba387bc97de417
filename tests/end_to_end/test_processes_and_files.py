import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, get_model, load_model, pretrain, resources, train
from lmbucket.backend import mx
from lmbucket.files.atomic import write_atomically
from lmbucket.models.folder import save_model
from lmbucket.threads import thread_count
from lmbucket.training.optimizer import Optimizer
from tests.inference.models import random_model
from tests.training.support import (
    ROOT,
    TINY,
    TRAIN,
    VALID,
    assert_same_run,
    flags,
    running,
    snapshot,
)

FIXTURES = ROOT / "tests" / "fixtures"
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path / "model", random_model())
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("out", "theirs", "format"),
    [
        ("corpus.txt", "corpus.txt", "onnx"),
        ("model/run.json", "model/run.json", "onnx"),
        ("m.params", "m.params.vocab", "gluonnlp"),
        ("m", "m-0000.params", "symbol"),
        ("m", "m.export.json", "symbol"),
        ("m", "m.tokenizer/tokenizer.json", "onnx"),
    ],
)
def test_an_export_replaces_only_an_export(out, theirs, format, folder, tmp_path, cli):
    command = "export", folder, "--out", tmp_path / out, "--format", format
    for _ in ("before any export", "after one"):
        write_atomically(tmp_path / theirs, "precious")
        outcome = cli(*command)
        assert outcome.code == 2 and "--force" in outcome.err
        assert (tmp_path / theirs).read_text() == "precious" and not any(tmp_path.rglob(".*"))
        assert cli(*command, "--force").code == cli(*command).code == 0


def test_a_plot_and_a_corpus_replace_only_their_own(tmp_path, cli):
    commands = {
        f"a.{kind}": ["inspect", TRAIN, "--plot", tmp_path / f"a.{kind}"] for kind in ("png", "pdf")
    }
    for name, command in (
        commands | {"pydoc.test.txt": ["data", "get", "pydoc", "--out", tmp_path]}
    ).items():
        (tmp_path / name).write_text("precious")
        assert cli(*command).code == 2 and (tmp_path / name).read_text() == "precious"
        assert cli(*command, "--force").code == cli(*command).code == 0


def test_the_next_writer_clears_what_a_killed_one_left(folder, tmp_path):
    with subprocess.Popen(["true"]) as dead:
        pass
    left = tmp_path / f".m.onnx.export.json.{dead.pid}-files.partial"
    alive = tmp_path / f".m.onnx.export.json.{os.getppid()}.partial"
    for path in (left / "m.onnx", alive):
        write_atomically(path, "half")
    load_model(folder).export(tmp_path / "m.onnx")
    assert list(tmp_path.glob(".*")) == [alive]


@pytest.mark.parametrize("needed", ["init", "tokenizer", "vocab", "bert"])
def test_a_run_resumes_after_what_it_began_from_has_moved(needed, tmp_path):
    source = shutil.copytree(
        FIXTURES / ("gpt2-hub" if needed == "init" else "bert-hub"), tmp_path / "given"
    )
    start, run = train, {"train": TRAIN, "valid": VALID, "epochs": 2, "lr": 0.01}
    if needed in ("init", "bert"):
        start, run = pretrain if needed == "bert" else train, run | {"init": source, "dropout": 0.2}
    else:
        run |= {needed: source / "vocab.txt", "lowercase": True, "hidden": 8}
    start(**run, out=tmp_path / "whole")
    start(**run, out=tmp_path / "paused", max_steps=2)
    shutil.rmtree(source)
    start(**run, out=tmp_path / "paused", max_steps=4)
    start(**run, out=tmp_path / "paused")
    whole, paused = ((tmp_path / n / "weights.safetensors") for n in ("whole", "paused"))
    assert load_model(whole.parent).score("the a") == load_model(paused.parent).score("the a")
    with pytest.raises(LmbucketError):
        start(**run, out=tmp_path / "new")


@pytest.mark.parametrize("kept", [0, 200])
def test_checkpoints_stand_in_for_a_cut_off_record(kept, tmp_path, caplog):
    train(**TINY, out=tmp_path / "whole")
    train(**TINY, out=tmp_path / "cut", max_steps=3)
    os.truncate(tmp_path / "cut" / "run.json", kept)
    with pytest.raises(LmbucketError, match="other data or settings"):
        train(**TINY, out=tmp_path / "cut", seed=1)
    train(**TINY, out=tmp_path / "cut")
    assert "run.json is damaged" in caplog.text
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_held_out_files_and_the_run_itself_are_no_part_of_the_training_folder(tmp_path, caplog):
    (texts := tmp_path / "texts").mkdir()
    run = TINY | {"train": texts, "valid": shutil.copy(VALID, texts)}
    shutil.copy(TRAIN, texts)
    train(**run, out=texts / "runs" / "first", max_steps=3)
    train(**run, out=texts / "runs" / "first")
    train(**run, out=tmp_path / "second")
    train(**TINY, out=tmp_path / "plain")
    assert "valid.txt is not training text" in caplog.text and "flatters" not in caplog.text
    for other in (texts / "runs" / "first", tmp_path / "second"):
        assert_same_run(other, tmp_path / "plain")
    train(**TINY | {"valid": TRAIN}, out=tmp_path / "same")
    assert "trained on and also held out" in caplog.text


@pytest.mark.parametrize("fault", ["nan", "memory"])
def test_a_failed_update_leaves_the_last_good_model(fault, tmp_path, monkeypatch, cli):
    command = "train", *flags(**TINY, out=tmp_path / "run", checkpoint_every=1)
    assert cli(*command, "--max-steps", 2).code == 0
    good, step = load_model(tmp_path / "run").score("the"), Optimizer.step

    def failing(self, *given):
        norm = step(self, *given)
        if fault == "memory":
            raise mx.MXNetError(
                "Traceback:\n  [bt] (0) libmxnet.so\n"
                "MXNetError: cudaMalloc retry failed: out of memory"
            )
        self.parameters["decoder.bias"].data()[-1] = np.nan
        return norm

    monkeypatch.setattr(Optimizer, "step", failing)
    outcome = cli(*command)
    assert outcome.code == 2 and "[bt]" not in outcome.err
    assert ("not finite" if fault == "nan" else "--batch-size") in outcome.err.splitlines()[-1]
    assert load_model(tmp_path / "run").score("the") == good
    assert max(tmp_path.glob("run/checkpoints/*")).name == "step-0000000002.safetensors"


def test_mxnets_errors_are_one_line_in_any_command(folder, monkeypatch, cli):
    monkeypatch.setattr(
        LoadedModel, "scorer", lambda *_, **__: mx.nd.dot(mx.nd.ones(2), mx.nd.ones(3))
    )
    outcome = cli("generate", folder)
    assert outcome.code == 2 and outcome.err.count("\n") == 1 and "shape" in outcome.err


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train --hidden 1000000", "lower --hidden"),
        ("train --model gpt --hidden 320000", "lower --hidden"),
        ("train --layers 99999999", "lower --layers"),
        ("pretrain --units 320000", "lower --hidden"),
    ],
)
def test_a_model_that_cannot_fit_is_refused(command, remedy, tmp_path, cli):
    outcome = cli(*command.split(), "--train", TRAIN, "--out", tmp_path / "run")
    assert outcome.code == 2 and remedy in outcome.err and not snapshot(tmp_path)


def test_so_are_a_batch_and_a_beam(folder, tmp_path, monkeypatch):
    with pytest.raises(LmbucketError, match="needs at least"):
        get_model("lstm", {"a": 0}, hidden=10**6)
    model = load_model(folder)
    monkeypatch.setattr(resources, "free_memory", lambda: 3e5)
    with pytest.raises(LmbucketError, match="lower --batch-size"):
        train(train=TRAIN, hidden=12, batch_size=200, num_buckets=1, out=tmp_path / "run")
    monkeypatch.setattr(resources, "free_memory", lambda: 3e4)
    with pytest.raises(LmbucketError, match="lower --beam"):
        model.generate(beam=1024)


def test_a_wide_beam_is_searched_in_parts(monkeypatch):
    model = LoadedModel(random_model())
    whole = model.generate(beam=70, count=70, max_length=4)
    monkeypatch.setattr("lmbucket.inference.generating.beam._SCORES_AT_A_TIME", 35)
    assert model.generate(beam=70, count=70, max_length=4) == whole


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "900", "a/memory.stat": "anon 200"}),
        ("4:cpu,cpuacct:/a/b\n3:memory:/a/b", {"memory/memory.limit_in_bytes": "700"}),
    ],
)
def test_the_limits_of_a_parent_group_are_heeded(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"cgroup": membership}).items():
        write_atomically(tmp_path / name, content + "\n")
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    assert resources.free_memory() == 700


def test_threads_are_the_allowed_cores_unless_they_are_chosen(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert thread_count() == 3


def test_workers_exit_after_frequent_checkpoints(tmp_path):
    with running(**TINY, out=tmp_path / "run", workers=2, checkpoint_every=2) as process:
        assert json.loads(process.communicate(timeout=90)[0])["epochs"] == 2
