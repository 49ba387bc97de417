import errno
import json
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks.faults import fault_run
from lmbucket import LmbucketError, load_model, train
from lmbucket.files.tensors import read_tensors, write_tensors
from lmbucket.kernels.native import library
from lmbucket.training.optimizer import LearningRateSchedule
from tests.training.support import (
    ROOT,
    TEST,
    TINY,
    TRAIN,
    VALID,
    assert_same_run,
    records,
    running,
    snapshot,
    wait_for_checkpoint,
    write_mix,
)

pytestmark = pytest.mark.usefixtures("no_report")
LONG = {**TINY, "epochs": 10_000}


def without_times(folder):
    times = ("seconds", "tokens_per_second")
    return [{k: v for k, v in each.items() if k not in times} for each in records(folder, "epoch")]


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 2},
        {
            "precision": "bf16" if library().runs_bf16() else "float32",
            "model": "awd",
            "accumulate": 2,
        },
        {"model": "gru", "accumulate": 4},
        {"precision": "int16", "samples": 30, "accumulate": 3},
        {"model": "awd_lstm_lm_600", "embed": 8, "accumulate": 2},
        {"context": "stream", "window": 9, "samples": 30},
        {"ctx": "cpu:0,cpu:1", "context": "stream", "window": 17, "kernels": False},
        {"optimizer": "sgd", "schedule": "plateau", "lr": 60, "epochs": 4, "accumulate": 2},
        {"tokenizer": "wordpiece", "max_vocab": 150, "accumulate": 3},
    ],
    ids=str,
)
def test_stopping_after_every_step_changes_nothing(tmp_path, options):
    settings = {**TINY, **options}
    whole = train(out=tmp_path / "whole", **settings)
    for step in range(1, whole["steps"] + 1):
        last = train(out=tmp_path / "parts", max_steps=step, **settings)
        assert last["steps"] == step
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert without_times(tmp_path / "parts") == without_times(tmp_path / "whole")
    assert last["valid"] == whole["valid"] and last["tokens"] == whole["tokens"]


def test_a_mix_resumes_with_each_corpus_in_its_place(tmp_path):
    settings = {"config": write_mix(tmp_path / "m.toml", "randomized"), "context": "stream"}
    settings.update(window=5, steps_per_epoch=15)
    train(out=tmp_path / "whole", **settings)
    for step in (1, 7, 15, 22, 30):
        train(out=tmp_path / "parts", max_steps=step, **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_finished_run_changes_nothing_and_more_epochs_extend_it(tmp_path):
    settings = {**TINY, "schedule": "constant", "warmup": 2}
    first = train(out=tmp_path / "a", **settings)
    before = snapshot(tmp_path)
    assert train(out=tmp_path / "a", **settings) == first
    assert snapshot(tmp_path) == before
    tested = train(out=tmp_path / "a", test=TEST, **settings)["test_perplexity"]
    assert tested == pytest.approx(load_model(tmp_path / "a").evaluate(TEST)["perplexity"], 1e-5)
    for name in "ab":
        assert train(out=tmp_path / name, **{**settings, "epochs": 5})["epochs"] == 5
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert len(list((tmp_path / "a" / "checkpoints").iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda b: b[:-40], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog, damage):
    train(out=tmp_path / "whole", **TINY)
    train(out=tmp_path / "a", max_steps=4, checkpoint_every=1, **TINY)
    newest = max((tmp_path / "a" / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    train(out=tmp_path / "a", **TINY)
    assert f"{newest.name} is damaged" in caplog.text
    assert_same_run(tmp_path / "a", tmp_path / "whole")


def test_no_usable_checkpoint_is_an_error_not_a_restart(tmp_path):
    train(out=tmp_path, max_steps=1, **TINY)
    (only,) = (tmp_path / "checkpoints").iterdir()
    arrays, header = read_tensors(only)
    write_tensors(only, arrays, json.dumps({**json.loads(header), "version": 99}))
    with pytest.raises(LmbucketError, match=r"version 99.*upgrade"):
        train(out=tmp_path, **TINY)
    only.write_bytes(b"junk")
    with pytest.raises(LmbucketError, match=r"every checkpoint .* is damaged"):
        train(out=tmp_path, **TINY)
    only.unlink()
    with pytest.raises(LmbucketError, match="no checkpoint to go on from"):
        train(out=tmp_path, **TINY)
    assert load_model(tmp_path).score("the").tokens == 2


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    train(out=tmp_path / "whole", **TINY)
    train(out=tmp_path / "a", max_steps=2, **TINY)
    open_path = Path.open

    def runs_out(path, mode="r", *more, **options):
        if "step-" not in path.name or mode != "wb":
            return open_path(path, mode, *more, **options)
        with open_path(path, mode) as begun:
            begun.write(b"the first bytes")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", runs_out)
        with pytest.raises(LmbucketError, match=r"No space left.*free some disk space"):
            train(out=tmp_path / "a", **TINY)
    assert len(list((tmp_path / "a" / "checkpoints").iterdir())) == 1
    train(out=tmp_path / "a", **TINY)
    assert_same_run(tmp_path / "a", tmp_path / "whole")


def test_changes_are_refused_by_name_but_a_moved_file_is_no_change(tmp_path):
    train(out=tmp_path / "m", max_steps=2, **TINY)
    before = snapshot(tmp_path / "m")
    with pytest.raises(LmbucketError, match=r"lr was 0\.005 and is now 0\.01"):
        train(out=tmp_path / "m", lr=0.01, **TINY)
    moved = Path(shutil.copy(TRAIN, tmp_path))
    moved.write_text(TRAIN.read_text() + "the the\n")
    with pytest.raises(LmbucketError, match=r"training data\..*sentences was 150 and is now 151"):
        train(out=tmp_path / "m", **{**TINY, "train": moved})
    assert snapshot(tmp_path / "m") == before
    moved.write_text(TRAIN.read_text())
    assert train(out=tmp_path / "m", **{**TINY, "train": moved})["epochs"] == 2


def test_checkpoints_come_by_time_too(tmp_path):
    train(out=tmp_path, checkpoint_minutes=1e-9, keep_checkpoints=9, max_steps=4, **TINY)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_a_second_run_is_refused(tmp_path, number):
    with running(out=tmp_path / "a", **LONG) as process:
        wait_for_checkpoint(tmp_path / "a")
        with pytest.raises(LmbucketError, match="another run is using"):
            train(out=tmp_path / "a", **LONG)
        process.send_signal(number)
        complaint = process.communicate(timeout=60)[1]
    step = int(max((tmp_path / "a").glob("checkpoints/step-*")).stem[5:])
    assert process.returncode == 128 + number and f"saved at step {step};" in complaint
    for name in "ab":
        train(out=tmp_path / name, max_steps=step + 3, **LONG)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_sigkill_at_random_moments(tmp_path):
    assert fault_run(tmp_path, "lstm", kills=3)["same bit for bit"]


def test_a_version_1_run_opens_and_resumes(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "run-v1"
    expected = json.loads((fixture / "expected.json").read_text())
    out = shutil.copytree(fixture / "model", tmp_path / "m")
    assert load_model(out).evaluate(fixture / "text.txt")["nll"] == pytest.approx(expected["nll"])
    texts = {"train": fixture / "text.txt", "valid": fixture / "text.txt"}
    result = train(out=out, **texts, **expected["settings"])
    assert result["valid_perplexity"] == pytest.approx(expected["finished"], rel=1e-4)


def test_extending_a_run_that_ended_in_mid_epoch_keeps_its_best_model(tmp_path, monkeypatch):
    settings = {**TINY, "epochs": None}
    first = train(out=tmp_path, max_steps=9, **settings)
    assert first["best_step"] == 9 and first["epochs"] == 1
    monkeypatch.setattr(
        LearningRateSchedule, "rate", lambda *_: -0.05
    )  # every further step does harm
    assert train(out=tmp_path, max_steps=20, **settings)["valid"] == first["valid"]
    assert load_model(tmp_path).evaluate(VALID)["nll"] == pytest.approx(
        first["valid"]["text"]["nll"]
    )


def test_a_checkpoint_in_the_first_epoch_leaves_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(LearningRateSchedule, "rate", lambda _, step, __: 0.01 / (2 - step))
    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path, checkpoint_every=1, **TINY)
    assert load_model(tmp_path).score("the").tokens == 2


def test_a_finished_run_restores_its_damaged_model(tmp_path):
    result = train(out=tmp_path, **TINY)
    (tmp_path / "weights.safetensors").write_bytes(b"junk")
    assert train(out=tmp_path, **TINY) == result
    assert load_model(tmp_path).evaluate(VALID)["nll"] == pytest.approx(
        result["valid"]["text"]["nll"]
    )


def test_a_long_history_is_thinned_but_keeps_every_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("lmbucket.reports.progress.MOST_RECORDS", 12)
    result = train(out=tmp_path, log_every=1, **{**TINY, "epochs": 4})
    steps = [record["step"] for record in records(tmp_path, "steps")]
    assert len(steps) <= 12 and steps[-1] == result["steps"] > 20
    assert len(records(tmp_path, "epoch")) == 4
