import json
import math
import shutil

import numpy as np
import pytest

from lmbucket import LmbucketError, load_model, prepare, train
from lmbucket.backend import mx
from lmbucket.kernels import native
from lmbucket.models.weights import get_weights
from lmbucket.training.optimizer import LearningRateSchedule
from lmbucket.training.state.keeper import Keeper
from tests.training.support import (
    TEST,
    TINY,
    TRAIN,
    VALID,
    assert_same_run,
    flags,
    last_state,
    records,
    snapshot,
    unigram_perplexity,
    write_mix,
)

pytestmark = pytest.mark.usefixtures("no_report")
NEEDS_BF16 = pytest.mark.skipif(not native.library().runs_bf16(), reason="no bf16 here")


def targets(path):
    return sum(len(line.split()) + 1 for line in path.read_text().splitlines() if line.strip())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "gru"},
        {"model": "rnn"},
        {"model": "awd", "layers": 2, "weight_drop": 0.2},
        pytest.param({"precision": "bf16"}, marks=NEEDS_BF16),
        {"optimizer": "sgd", "lr": 10, "tie": False},
        {"optimizer": "sgd", "lr": 3, "momentum": 0.7},
        {"optimizer": "adam", "weight_decay": 1e-5, "model": "rnn_relu"},
        {"samples": 40, "embed": 16},
        {"context": "stream", "window": 6, "batch_size": 16},
        {"tokenizer": "bpe", "max_vocab": 120},
        {"batch_tokens": 100, "batch_size": None, "max_length": 6},
    ],
    ids=str,
)
def test_learns_and_reports_what_eval_finds(tmp_path, options):
    settings = {**TINY, "hidden": 32, "batch_size": 10, "epochs": 5, "lr": 0.03, **options}
    result = train(out=tmp_path, test=TEST, **settings)
    model = load_model(tmp_path)
    assert result["valid_perplexity"] < 0.85 * unigram_perplexity(tmp_path, TRAIN, VALID)
    measured = model.evaluate(TEST, batch_size=3)
    assert result["test_perplexity"] == pytest.approx(measured["perplexity"], rel=1e-5)
    assert result["context"] == measured["context"] == options.get("context", "sentence")
    if "tokenizer" not in options:
        assert (result["tokens"], result["test_tokens"]) == (5 * targets(TRAIN), targets(TEST))


@pytest.mark.parametrize("name", ["standard_lstm_lm_200", "awd_lstm_lm_600", "big_rnn_lm_2048_512"])
def test_zoo_models_train(tmp_path, name):
    settings = {**TINY, "hidden": 24, "batch_size": 10, "epochs": 6, "lr": 0.02}
    result = train(out=tmp_path, model=name, embed=24, **settings)
    assert result["valid_perplexity"] < 0.85 * unigram_perplexity(tmp_path, TRAIN, VALID)


def test_a_run_says_which_kernels_and_precision_it_used(tmp_path, cli, monkeypatch):
    def said(name, *more):
        outcome = cli("train", "--json", *flags(out=tmp_path / name, **TINY), *more)
        result = json.loads(outcome.out)
        assert f"kernels: {result['kernels']}; precision: {result['precision']}" in outcome.err
        return result["kernels"], result["precision"]

    assert said("plain") == (native.variant(), "float32")
    assert said("stock", "--no-kernels") == ("stock", "float32")
    monkeypatch.setenv("LMBUCKET_KERNELS", "portable")
    assert said("portable") == ("portable", "float32")
    assert_same_run(tmp_path / "plain", tmp_path / "portable", 1e-4)
    with pytest.raises(LmbucketError, match="cannot run in precision bf16"):
        train(out=tmp_path / "lacking", precision="bf16", **TINY)


@pytest.mark.parametrize(
    ("precision", "model", "share"),
    [
        pytest.param("bf16", {}, 0.01, marks=NEEDS_BF16),
        ("int16", {}, 1e-3),
        ("int16", {"model": "gpt", "heads": 2, "samples": 30}, 1e-3),
    ],
    ids=str,
)
def test_rounded_products_train_and_score_nearly_as_float32_does(
    tmp_path, cli, precision, model, share
):
    settings, folder = TINY | model, tmp_path / precision
    found = {p: train(out=tmp_path / p, precision=p, **settings) for p in ("float32", precision)}
    exact, rough = (result["valid_perplexity"] for result in found.values())
    assert found[precision]["precision"] == precision
    assert exact != rough == pytest.approx(exact, share)
    assert {array.dtype.name for array in last_state(folder).values()} == {"float32"}
    report = json.loads(cli("eval", folder, VALID, "--precision", precision, "--json").out)
    assert report["precision"] == precision
    assert rough != report["perplexity"] == pytest.approx(rough, share)


@pytest.mark.parametrize("model", ["lstm", "gru", "awd"])
def test_the_number_of_threads_changes_no_bit(tmp_path, model):
    for threads in (1, 3):
        train(out=tmp_path / str(threads), model=model, threads=threads, **{**TINY, "hidden": 90})
    assert_same_run(tmp_path / "1", tmp_path / "3")


def test_a_model_overfitted_on_two_words_says_them_and_stops(tmp_path):
    (tmp_path / "ab.txt").write_text("a b\n" * 64)
    train(train=tmp_path / "ab.txt", out=tmp_path / "m", hidden=16, batch_size=4, lr=0.05)
    assert load_model(tmp_path / "m").generate(temperature=0) == ["a b"]


def test_a_store_trains_as_its_text_does(tmp_path):
    prepare([TRAIN], tmp_path / "store")
    train(out=tmp_path / "a", **TINY)
    train(out=tmp_path / "b", **{**TINY, "train": tmp_path / "store"})
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_both_paths_train_the_same_model(tmp_path):
    for kernels in (True, False):
        train(out=tmp_path / str(kernels), kernels=kernels, dropout=0, layers=2, **TINY)
    assert_same_run(tmp_path / "True", tmp_path / "False", 1e-4)


@pytest.mark.parametrize("tie", [True, False])
def test_updating_touched_rows_alone_changes_nothing(tmp_path, tie):
    settings = {**TINY, "optimizer": "sgd", "samples": 20, "tie": tie, "dropout": 0, "lr": 1}
    for kernels in (True, False):  # the stock update reads every row
        train(out=tmp_path / str(kernels), kernels=kernels, accumulate=2, **settings)
    assert_same_run(tmp_path / "True", tmp_path / "False", 1e-5)


def test_accumulation_is_weighted_by_tokens(tmp_path):
    text = tmp_path / "two.txt"
    text.write_text("\n".join(" ".join(f"w{n % 7}" for n in range(size)) for size in (10, 100)))
    common = {"train": text, "hidden": 8, "dropout": 0, "optimizer": "sgd", "lr": 1, "epochs": 1}
    one = train(out=tmp_path / "one", batch_size=2, buckets=[101], **common)
    two = train(out=tmp_path / "two", batch_size=1, accumulate=2, **common)
    assert (one["steps"], one["tokens"]) == (two["steps"], two["tokens"]) == (1, 112)
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-6)


def test_a_clipped_sgd_step_has_exactly_the_limit_for_its_length(tmp_path):
    common = {**TINY, "optimizer": "sgd", "clip": 0.01, "max_steps": 1, "warmup": 0}
    for lr in (1, 3):
        train(out=tmp_path / str(lr), lr=lr, **common)
    near, far = (get_weights(load_model(tmp_path / name).block) for name in "13")
    distance = math.sqrt(sum(((near[name] - far[name]) ** 2).sum() for name in near))
    assert distance == pytest.approx(2 * 0.01, rel=1e-3)


def test_the_epochs_loss_does_not_depend_on_logging(tmp_path):
    found = []
    for every in (1, 5, 10):
        train(out=tmp_path / str(every), log_every=every, **TINY)
        found.append([record["train"] for record in records(tmp_path / str(every), "epoch")])
    assert found[0] == found[1] == found[2]
    steps = [record for record in records(tmp_path / "1", "steps") if record["epoch"] == 1]
    tokens = np.diff([0] + [record["tokens"] for record in steps])
    losses = [record["train"]["next_token"] for record in steps]
    assert found[0][0]["next_token"] == pytest.approx(np.average(losses, weights=tokens))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ("constant", [1, 2, 2, 2, 2, 2]),
    ],
)
def test_schedules(schedule, rates):
    plan = LearningRateSchedule(2, schedule, warmup=2, horizon=6)
    assert [plan.rate(step) for step in range(6)] == pytest.approx(rates)


def test_plateau_early_stopping_and_the_best_model(tmp_path):
    settings = {**TINY, "hidden": 48, "dropout": 0, "epochs": 60, "lr": 0.05, "warmup": 0}
    result = train(out=tmp_path, schedule="plateau", patience=2, log_every=1, **settings)
    losses = [record["valid"]["text"]["loss"] for record in records(tmp_path, "epoch")]
    assert result["stopped_early"] and np.argmin(losses) == len(losses) - 3
    assert math.log(load_model(tmp_path).evaluate(VALID)["perplexity"]) == pytest.approx(
        min(losses)
    )
    rates = {record["epoch"]: record["lr"] for record in records(tmp_path, "steps")}
    assert rates[len(losses)] == pytest.approx(rates[len(losses) - 1] / 4)


def test_fine_tuning_starts_from_the_model_and_keeps_its_vocabulary(tmp_path):
    first = train(out=tmp_path / "a", **{**TINY, "epochs": 8})
    tuning = {"init": tmp_path / "a", "train": VALID, "valid": VALID, "dropout": 0.1}
    tuned = train(out=tmp_path / "b", lr=0.02, **tuning)
    assert tuned["valid_perplexity"] < 0.95 * first["valid_perplexity"]
    a, b = (load_model(tmp_path / name) for name in "ab")
    assert a.tokenizer.vocabulary == b.tokenizer.vocabulary and b.block.config.dropout == 0.1
    with pytest.raises(LmbucketError, match="has its own hidden"):
        train(out=tmp_path / "c", hidden=7, **tuning)


@pytest.mark.parametrize(
    ("sampler", "weights", "share"),
    [
        ("randomized", ("weight = 3", "weight = 1"), 0.75),
        ("alternating", ("weight = 1\nsecond_weight = 1", "weight = 0\nsecond_weight = 1"), 0.75),
        ("round_robin", ("", ""), 0.5),
    ],
)
def test_corpora_mix_by_their_weights_and_each_improves(tmp_path, sampler, weights, share):
    config = write_mix(tmp_path / "mix.toml", sampler, weights)
    result = train(config=config, out=tmp_path / "m", steps_per_epoch=100)
    assert result["batches_drawn"]["stories"] / 200 == pytest.approx(share, abs=0.07)
    first, second = (record["valid"] for record in records(tmp_path / "m", "epoch"))
    assert all(second[name]["loss"] < first[name]["loss"] - 0.02 for name in ("stories", "notes"))


def test_a_corpus_without_a_weight_is_named(tmp_path):
    config = write_mix(tmp_path / "mix.toml", "randomized", ("weight = 3", ""))
    with pytest.raises(LmbucketError, match="notes"):
        train(config=config, out=tmp_path / "m")


def test_flags_override_the_file_however_it_was_saved(tmp_path, cli):
    text = (
        f'# café\ntrain = "{TRAIN.as_posix()}"\nhidden\xa0= 10\nlayers = 2\nmax-steps = 2\nlr = 1'
    )
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "s.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        out = tmp_path / encoding
        outcome = cli(
            "train", "--config", tmp_path / "s.toml", "--out", out, "--hidden", 6, "--json"
        )
        assert json.loads(outcome.out)["steps"] == 2
        assert (load_model(out).block.config.hidden, load_model(out).block.config.layers) == (6, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden = 3", "did you mean 'hidden'"),
        ('epochs = "two"', r"Expected `int.*epochs"),
        ("lr = fast\n", "line 1"),
        ("dropout = 1.5", "dropout must be"),
        ("[corpora.a]\ntrain = 'x'\nwieght = 2", "did you mean 'weight'"),
        ("a = " + "[" * 5000, "s.toml"),
    ],
    ids=range(6),
)
def test_a_bad_settings_file_is_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(LmbucketError, match=message) as caught:
        train(config=tmp_path / "s.toml", out=tmp_path / "m")
    assert "s.toml" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": "absent.txt"}, "absent.txt"),
        ({"valid": "empty.txt"}, "empty.txt"),
        ({"lr": -1}, "lr must be"),
        ({"lr": "nan"}, "lr must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"model": "lsmt"}, "did you mean 'lstm'"),
        ({"model": "bert_12_768_12"}, "pretrain"),
        ({"hiden": 3}, "--hiden"),
        ({"epochs": "two"}, "--epochs"),
        ({"context": "stream", "batch_tokens": 50}, "--window"),
        ({"batch_size": 8, "batch_tokens": 500}, "leave out --batch-size"),
        ({"init": "m0", "tokenizer": "char"}, "leave out --tokenizer"),
        ({"weight_drop": 0.5}, "add --model awd"),
        ({"model": "awd", "drop_e": 1}, "drop_e must be"),
        ({"precision": "float16"}, "--precision"),
        ({"ctx": "tpu"}, "not a context"),
        ({"ctx": "gpu:99"}, "gpu:99 is not available"),
    ],
    ids=str,
)
def test_mistakes_get_one_line_and_leave_nothing(tmp_path, monkeypatch, cli, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    outcome = cli("train", *flags(out="m", **{**TINY, **change}))
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err and not (tmp_path / "m").exists()


def test_a_nan_stops_the_run_and_spares_the_good_model(tmp_path, monkeypatch):
    train(out=tmp_path / "m", **TINY)
    shutil.copytree(tmp_path / "m", tmp_path / "before")
    resume = Keeper.resume

    def poisoned(self):
        resume(self)
        self.loop.learner.task.block.decoder.bias.data()[3] = np.nan

    monkeypatch.setattr(Keeper, "resume", poisoned)
    with pytest.raises(LmbucketError, match=r"diverged: the loss at step \d+ is nan"):
        train(out=tmp_path / "m", **{**TINY, "epochs": 3})
    assert_same_run(tmp_path / "m", tmp_path / "before")


def test_a_run_that_diverged_at_once_can_start_again_with_a_lower_rate(tmp_path):
    with pytest.raises(LmbucketError, match=r"diverged.*lower --lr"):
        train(out=tmp_path, optimizer="sgd", lr=1e30, **TINY)
    assert train(out=tmp_path, optimizer="sgd", lr=1, **TINY)["epochs"] == 2


def test_keywords_take_python_objects_and_flags_take_commas(tmp_path, cli):
    first = train(out=tmp_path, ctx=[mx.cpu(0), mx.cpu(1)], buckets=range(5, 16, 5), **TINY)
    same = cli("train", "--json", *flags(out=tmp_path, buckets="5,10,15", **TINY))
    assert json.loads(same.out) == first
    with pytest.raises(LmbucketError, match="lr must be"):
        train(out=tmp_path, lr=math.nan, **TINY)
    with pytest.raises(LmbucketError, match="give --valid"):
        train(out=tmp_path / "other", train=TRAIN, patience=1)


@pytest.mark.parametrize("precision", ["bf16", "int16"])
def test_a_precision_is_refused_where_it_would_be_ignored(tmp_path, precision):
    with pytest.raises(LmbucketError, match=f"{precision} is for models that run on the C"):
        train(out=tmp_path, precision=precision, kernels=False, **TINY)


def test_training_refuses_int8(tmp_path):
    with pytest.raises(LmbucketError, match=r"int8.*int16"):
        train(out=tmp_path / "run", precision="int8", **TINY)
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(LmbucketError, match=r"thesis\.tex"):
        train(out=tmp_path, **TINY)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_speed_times_all_three(cli, layout):
    outcome = cli("speed", "--json", *flags(train=TRAIN, hidden=8, layout=layout, seconds=0.05))
    result = json.loads(outcome.out)
    rates = {kind: result[f"{kind}_tokens_per_second"] for kind in ("dummy", "real", "iterator")}
    assert min(rates.values()) > 0 and result["layout"] == layout
    assert result["limited_by"] == ("model" if rates["dummy"] <= rates["iterator"] else "iterator")


@pytest.mark.gpu
def test_a_gpu_trains_the_same_model(tmp_path):
    every_gpu = ",".join(f"gpu:{n}" for n in range(mx.context.num_gpus()))
    for name, ctx in (("cpu", "cpu"), ("gpu", every_gpu)):
        train(out=tmp_path / name, ctx=ctx, dropout=0, **TINY)
    assert_same_run(tmp_path / "cpu", tmp_path / "gpu", 1e-3)


def test_long_paragraphs_are_all_trained_on(tmp_path, corpora):
    settings = {"max_vocab": 50, "hidden": 8, "buckets": [10, 20, 30, 40, 50, 60]}
    result = train(train=corpora / "wiki2.valid.txt", out=tmp_path, epochs=1, **settings)
    assert result["tokens"] == 216_347


def test_penn_treebank_test_has_its_exact_token_count(tmp_path, corpora):
    data = {split: corpora / f"ptb.{split}.txt" for split in ("train", "test")}
    result = train(out=tmp_path, hidden=16, max_steps=200, lr=0.05, **data)
    assert result["test_tokens"] == 82_430
    assert result["test_perplexity"] < 0.7 * unigram_perplexity(tmp_path, *data.values())


def test_one_line_of_a_million_words_is_trained_on_and_scored(tmp_path):
    text = tmp_path / "line.txt"
    text.write_text("a b c d " * 250_000)
    result = train(train=text, valid=text, out=tmp_path / "m", hidden=8, epochs=1, lr=0.05)
    assert result["tokens"] == result["valid_tokens"] == 1_000_001
    assert result["valid_perplexity"] < 1.5
