"""Every setting is heeded or refused, a flag beats a file, and resuming compares meanings."""

import json
import shutil

import pytest

from lmbucket import LmbucketError, TextOptions, load_model, prepare, pretrain, train
from lmbucket.models.recurrent.awd import DROP_RATES
from lmbucket.training.language.settings import TrainSettings
from lmbucket.training.pretraining.settings import PretrainSettings
from lmbucket.training.resolution import resolve_settings
from tests.training.support import (
    SAMPLES,
    TINY,
    TRAIN,
    VALID,
    assert_same_run,
    flags,
    records,
    write_mix,
)

pytestmark = pytest.mark.usefixtures("no_report")
DOCUMENTS, PAIRS = SAMPLES / "documents.txt", SAMPLES / "relevance.tsv"


def recipe(folder, text):
    (folder / "recipe.toml").write_text(text)
    return folder / "recipe.toml"


def test_a_flag_at_its_default_beats_a_recipes_rival(tmp_path, cli):
    config = recipe(tmp_path, "batch_tokens = 40\ntie = false\nnum_buckets = 1")
    common = flags(config=config, train=TRAIN, hidden=8, epochs=1, out=tmp_path / "m")
    result = json.loads(cli("train", "--json", *common, "--batch-size=32", "--tie").out)
    assert result["steps"] == 5 and load_model(tmp_path / "m").block.config.tie  # 150 sentences


@pytest.mark.parametrize(
    ("text", "given", "name"),
    [
        ("batch_size = 7", {"batch_tokens": 50}, "batch_size"),
        ("buckets = [5, 20]", {"num_buckets": 3}, "buckets"),
        ("buckets = [5, 20]", {"max_length": 9}, "buckets"),
        ("num_buckets = 3", {"buckets": [5, 20]}, "num_buckets"),
        ("num_buckets = 3", {"context": "stream"}, "num_buckets"),
        ('context = "stream"\nwindow = 9', {"context": "sentence"}, "window"),
        ('epoch_task = "a"', {"steps_per_epoch": 3}, "epoch_task"),
        ("temperature = 2", {"sampler": "round_robin"}, "temperature"),
        ("max_vocab = 9", {"vocab": "words.txt"}, "max_vocab"),
    ],
)
def test_a_flag_displaces_what_would_undo_it(tmp_path, text, given, name):
    config, default = recipe(tmp_path, text), getattr(TrainSettings, name)
    assert getattr(resolve_settings(TrainSettings, {"config": config}), name) != default
    assert getattr(resolve_settings(TrainSettings, {"config": config, **given}), name) == default


def test_a_flag_beats_the_tables_too(tmp_path):
    config = write_mix(tmp_path / "mix.toml", "randomized", ("weight = 3", "weight = 1"))
    drawn = train(config=config, sampler="round_robin", out=tmp_path / "m")["batches_drawn"]
    assert drawn["stories"] == drawn["notes"]
    config = recipe(tmp_path, '[tasks.relevance]\ntrain = "a"\nbatch_size = 4')
    settings = resolve_settings(PretrainSettings, {"config": config, "batch_size": 32})
    assert settings.tasks["relevance"].batch_size is None


@pytest.mark.parametrize(
    ("idle", "message"),
    [
        ({"window": 9}, "leave out --window"),
        ({"context": "stream", "num_buckets": 3}, "leave out --num-buckets"),
        ({"context": "stream", "overlong": "drop"}, "leave out --overlong"),
        ({"buckets": [5, 20], "max_length": 9}, "leave out --max-length"),
        ({"temperature": 2}, "leave out --temperature"),
        ({"sampler": "round_robin"}, "leave out --sampler"),
        ({"epoch_task": "text"}, "leave out --epoch-task"),
        ({"model": "big_rnn_lm_2048_512", "tie": True}, "leave out tie"),
        ({"given": ["lr"]}, "unknown setting 'given'"),
        ({"network": {"vocab_size": 3}}, "follows from the tokenizer"),
    ],
    ids=str,
)
def test_what_would_be_ignored_is_refused(tmp_path, idle, message):
    with pytest.raises(LmbucketError, match=message):
        train(out=tmp_path, **TINY, **idle)


def test_so_is_what_a_task_a_mix_or_a_store_would_ignore(tmp_path):
    out, pairs = tmp_path / "m", {"train": PAIRS}
    with pytest.raises(LmbucketError, match="leave out --masking"):
        pretrain(out=out, tasks={"relevance": pairs}, masking="span")
    with pytest.raises(LmbucketError, match=r"\[tasks.relevance\] makes no use of pairing"):
        pretrain(out=out, tasks={"relevance": pairs | {"pairing": "order"}})
    with pytest.raises(LmbucketError, match="no use of the weight of 'stories'"):
        train(out=out, config=write_mix(tmp_path / "mix.toml", "round_robin", ("weight = 3", "")))
    prepare([TRAIN], tmp_path / "store", TextOptions(max_vocab=40))
    stored = {**TINY, "train": tmp_path / "store", "out": out}
    for idle in ({"lowercase": True}, {"tokenizer": "char"}, {"max_vocab": 30}):
        with pytest.raises(LmbucketError, match=f"leave out --{min(idle)[:3]}"):
            train(**stored, **idle)
    assert train(**stored, max_vocab=40, max_steps=1)["steps"] == 1


def test_spelling_out_a_default_is_no_change(tmp_path):
    common = {"train": TRAIN, "valid": VALID, "epochs": 2}
    whole = train(out=tmp_path / "whole", **common)
    train(out=tmp_path / "parts", max_steps=3, **common)
    spelt = {"hidden": 256, "embed": 256, "layers": 1, "dropout": 0.3, "context": "sentence"}
    spelt |= {"lr": 0.005, "warmup": whole["steps"] // 10, "model": "lstm", "max_vocab": 9999}
    train(out=tmp_path / "parts", **common, **spelt)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    for change in ({"dropout": 0.2}, {"warmup": 77}, {"samples": 9}, {"lowercase": True}):
        with pytest.raises(LmbucketError, match=f"{min(change)} was"):
            train(out=tmp_path / "parts", **common, **change)


def test_nor_is_it_for_bert(tmp_path):
    common = {"train": DOCUMENTS, "units": 32, "epochs": 1, "batch_size": 4, "out": tmp_path}
    pretrain(max_steps=1, **common)
    spelt = {"layers": 2, "hidden": 128, "heads": 1, "max_length": 128, "dropout": 0.1}
    assert pretrain(max_steps=2, model="bert", **common, **spelt)["steps"] == 2
    with pytest.raises(LmbucketError, match=r"masking\.probability was 0\.15"):
        pretrain(mask_probability=0.3, **common)


def test_steps_per_epoch_cuts_one_corpus_into_epochs(tmp_path):
    settings = {**TINY, "steps_per_epoch": 4, "epochs": 3}
    assert train(out=tmp_path / "whole", **settings)["steps"] == 12
    assert [record["step"] for record in records(tmp_path / "whole", "epoch")] == [4, 8, 12]
    for stop in (6, None):
        train(out=tmp_path / "parts", max_steps=stop, **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_init_heeds_what_agrees_with_its_model_and_refuses_the_rest(tmp_path):
    train(out=tmp_path / "a", model="gru", lowercase=True, tie=False, max_steps=1, **TINY)
    tuning = {"init": tmp_path / "a", "train": VALID, "out": tmp_path / "b", "epochs": 1}
    wrong = {
        "split_punctuation": True,
        "lowercase": False,
        "model": "lstm",
        "tie": True,
        "layers": 2,
    }
    for name, value in wrong.items():
        with pytest.raises(LmbucketError, match=f"leave out --{name.replace('_', '-')}"):
            train(**tuning, **{name: value})
    first = train(**tuning)
    assert train(**tuning, lowercase=True, model="gru", tie=False, hidden=12) == first
    assert train(**json.loads((tmp_path / "b" / "run.json").read_text())["settings"]) == first
    assert train(**tuning | {"init": shutil.copytree(tmp_path / "a", tmp_path / "moved")}) == first
    train(out=tmp_path / "other", model="gru", lowercase=True, tie=False, max_steps=2, **TINY)
    with pytest.raises(LmbucketError, match="init was"):
        train(**tuning | {"init": tmp_path / "other"})


def test_dropout_0_turns_off_all_the_rates_of_a_trained_awd(tmp_path):
    train(out=tmp_path / "a", model="awd", max_steps=1, **TINY)
    train(out=tmp_path / "b", init=tmp_path / "a", dropout=0, drop_e=0.2, max_steps=1, **TINY)
    config = load_model(tmp_path / "b").block.config
    assert [getattr(config, rate) for rate in DROP_RATES] == [0, 0, 0, 0, 0.2]


def test_the_flags_of_mxnets_examples_mean_what_ours_do(tmp_path, cli):
    text = TRAIN
    theirs = "--num-hidden 6 --num-embed=4 --num-layers 2 --num-epochs 1 --mom 0.5 --wd 0.01"
    theirs += " --kv-store device --stack-rnn False --rnntype gru --disp-batches 1 --model-prefix"
    ours = "--hidden 6 --embed 4 --layers 2 --epochs 1 --optimizer sgd --momentum 0.5"
    ours += " --weight-decay 0.01 --model gru --log-every 1 --out"
    records = []
    for number, words in enumerate((theirs, ours)):
        assert cli("train", "--train", text, *words.split(), tmp_path / str(number)).code == 0
        records.append(json.loads((tmp_path / str(number) / "run.json").read_text())["settings"])
    assert records[0] | {"out": ""} == records[1] | {"out": ""}
    refused = {"--bidirectional": "would see", "--load-epoch 3": "--init", "--nhid x": "--nhid"}
    refused |= {"--nhid 3 --hidden 4": "disagree", "--mom 0.9 --optimizer adam": "only --optimizer"}
    for words, message in refused.items():
        assert message in cli("train", "--train", text, "--out", tmp_path, *words.split()).err
