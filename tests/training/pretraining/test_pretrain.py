import json
import shutil

import numpy as np
import pytest

from lmbucket.errors import LmbucketError
from lmbucket.inference.loaded import load_model
from lmbucket.kernels.native import library
from lmbucket.models.weights import get_weights
from lmbucket.training.launch import pretrain
from tests.bert_support import ROOT, SAMPLES

RECIPE = "data/recipes/bert-sample.toml"
DOCUMENTS = SAMPLES / "documents.txt"
HUB_FOLDER = ROOT / "tests" / "fixtures" / "bert-hub"
SMALL = {"layers": 1, "units": 16, "max_steps": 1}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def weights_of(folder):
    return get_weights(load_model(folder).block)


def test_four_tasks_are_learnt_and_each_reports_its_own_metrics(cli, tmp_path):
    flags = ["--epochs", 1, "--steps-per-epoch", 400, "--lr", 0.004, "--dropout", 0, "--warmup", 9]
    outcome = cli("pretrain", "--config", RECIPE, "--out", tmp_path, "--json", *flags)
    valid = json.loads(outcome.out)["valid"]
    assert valid["masked_words"]["masked_word_loss"] < valid["masked_words"]["unigram_loss"] - 0.1
    assert {"masked_word_accuracy", "next_sentence_accuracy"} < set(valid["next_sentence"])
    assert valid["relevance"]["auc"] > 0.8 and valid["ranking"]["mean_reciprocal_rank"] > 0.8
    rows = [line.split("\t") for line in (SAMPLES / "relevance.tsv").read_text().splitlines()[1:]]
    scores = np.array(load_model(tmp_path).relevance([row[:2] for row in rows]))
    loss = -np.log(np.where([row[2] == "1" for row in rows], scores, 1 - scores)).mean()
    assert loss == pytest.approx(valid["relevance"]["loss"], abs=1e-4)


def test_a_paused_run_with_dropout_ends_at_the_same_weights(tmp_path):
    settings = {"config": RECIPE, "sampler": "randomized", "dropout": 0.2, "masking": "span"}
    unbroken = pretrain(out=tmp_path / "unbroken", **settings)
    pretrain(out=tmp_path / "paused", max_steps=5, **settings)
    assert pretrain(out=tmp_path / "paused", **settings)["valid"] == unbroken["valid"]
    np.testing.assert_equal(weights_of(tmp_path / "paused"), weights_of(tmp_path / "unbroken"))


def test_a_run_that_the_released_version_paused_ends_where_that_version_would(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "bert-run-v1"
    recorded = json.loads((fixture / "expected.json").read_text())
    result = pretrain(
        out=shutil.copytree(fixture / "run", tmp_path / "run"), **recorded["settings"]
    )
    assert result["valid"]["next_sentence"] == pytest.approx(recorded["valid"], rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "int16"])
def test_rounded_products_resume_exactly_and_stay_near_float32(tmp_path, monkeypatch, precision):
    if precision == "bf16" and not library().runs_bf16():
        pytest.skip("this CPU has no bf16")
    exact = pretrain(out=tmp_path / "float32", config=RECIPE)["valid"]["masked_words"]["loss"]
    settings = {"config": RECIPE, "precision": precision}
    result = pretrain(out=tmp_path / "unbroken", **settings)
    pretrain(out=tmp_path / "paused", max_steps=5, **settings)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    pretrain(out=tmp_path / "paused", **settings)
    np.testing.assert_equal(weights_of(tmp_path / "paused"), weights_of(tmp_path / "unbroken"))
    assert result["precision"] == precision
    assert exact != result["valid"]["masked_words"]["loss"] == pytest.approx(exact, rel=0.02)


def test_pretraining_refuses_int8(tmp_path):
    with pytest.raises(LmbucketError, match="int8 is for scoring"):
        pretrain(out=tmp_path, config=RECIPE, precision="int8")


def test_fine_tuning_starts_from_the_given_weights_and_adds_its_head(tmp_path):
    tasks = {"mine": {"kind": "relevance", "train": SAMPLES / "relevance.tsv"}}
    pretrain(out=tmp_path, init=HUB_FOLDER, tasks=tasks, max_steps=2, dropout=0.0)
    before, after = weights_of(HUB_FOLDER), weights_of(tmp_path)
    assert 1e-6 < max(np.abs(after[name] - before[name]).max() for name in before) < 1e-3
    heads = load_model(tmp_path).block.config.trained_heads
    assert heads == ("masked_words", "next_sentence", "relevance")


def test_roberta_is_given_masked_words_alone(tmp_path):
    settings = {**SMALL, "model": "roberta_12_768_12", "heads": 2, "hidden": 16}
    result = pretrain(out=tmp_path, train=DOCUMENTS, valid=DOCUMENTS, **settings)
    assert list(result["valid"]) == ["masked_words"]
    assert type(load_model(tmp_path).block.bert).__name__ == "RoBERTaModel"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to train on"),
        (["--train", DOCUMENTS, "--max-length", 3], "too small"),
        (["--train", DOCUMENTS, "--units", 10, "--heads", 4], "multiple of heads"),
        (["--train", DOCUMENTS, "--model", "lstm"], "bert_12_768_12"),
        (["--train", DOCUMENTS, "--init", HUB_FOLDER, "--max-length", 64], "32 positions"),
        (["--train", DOCUMENTS, "--init", HUB_FOLDER, "--layers", 3], "--init fixes"),
        (
            ["--train", DOCUMENTS, "--init", HUB_FOLDER, "--tokenizer", "bpe"],
            "leave out --tokenizer",
        ),
        (["--train", DOCUMENTS, "--config", RECIPE], "not as both"),
    ],
)
def test_mistakes_end_with_their_cause(cli, tmp_path, flags, message):
    outcome = cli("pretrain", "--out", tmp_path / "model", *flags)
    assert outcome.code == 2 and message in outcome.err


def test_a_store_without_berts_tokens_and_an_unknown_kind_are_errors(cli, tmp_path):
    cli("prepare", DOCUMENTS, "--out", tmp_path / "store")
    outcome = cli("pretrain", "--train", tmp_path / "store", "--out", tmp_path / "model")
    assert outcome.code == 2 and "[CLS], [SEP], [MASK]" in outcome.err
    (tmp_path / "tasks.toml").write_text('[tasks.rankings]\ntrain = "pairs.tsv"\n')
    outcome = cli("pretrain", "--config", tmp_path / "tasks.toml", "--out", tmp_path / "model")
    assert outcome.code == 2 and "did you mean 'ranking'" in outcome.err


def test_tables_without_a_header_need_the_flag_and_then_train_alike(cli, tmp_path, no_report):
    headed, bare = SAMPLES / "relevance.tsv", tmp_path / "bare.tsv"
    bare.write_text(headed.read_text().partition("\n")[2])

    def run(path, out, *flags):
        (config := tmp_path / "tasks.toml").write_text(
            f"units = 8\nepochs = 1\n[tasks.relevance]\ntrain = '{path}'\nvalid = '{path}'\n"
        )
        return cli("pretrain", "--config", config, "--out", tmp_path / out, "--json", *flags)

    assert "give --no-header" in run(bare, "refused").err
    expected = json.loads(run(headed, "headed").out)["valid"]
    assert json.loads(run(bare, "bare", "--no-header").out)["valid"] == expected
    with pytest.raises(LmbucketError, match="leave out --no-header"):
        pretrain(train=SAMPLES / "documents.txt", header=False, out=tmp_path / "documents")
