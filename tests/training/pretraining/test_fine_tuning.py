"""Classification and tagging tasks, from their files to a model that answers."""

import json
import logging
import shutil

import numpy as np
import pytest

from lmbucket import LmbucketError, load_model, pretrain, train
from lmbucket.models.weights import get_weights
from tests.bert_support import ROOT, SAMPLES
from tests.hub_heads import make_classifier
from tests.hub_variants import FIXTURES

REVIEWS = {"kind": "classification", "train": SAMPLES / "reviews.csv"}
ENTITIES = {"kind": "tagging", "train": SAMPLES / "entities.conll"}
BOTH = {
    "mood": REVIEWS | {"valid": SAMPLES / "reviews-valid.csv"},
    "names": ENTITIES | {"valid": SAMPLES / "entities.conll"},
}
SMALL = {"layers": 1, "units": 16, "batch_size": 8}
pytestmark = pytest.mark.usefixtures("no_report")


def weights_in(folder):
    return get_weights(load_model(folder).block)


def one_step(tmp_path, text, /, name="data.csv", valid=None, **task):
    (tmp_path / name).write_text(text)
    task = {"kind": "classification", "train": tmp_path / name, **task}
    if valid:
        task["valid"] = tmp_path / f"valid-{name}"
        task["valid"].write_text(valid)
    pretrain(out=tmp_path / "run", tasks={"mine": task}, max_steps=1, **SMALL)
    return load_model(tmp_path / "run")


def test_two_tasks_are_learnt_on_one_body(tmp_path):
    settings = {"lowercase": True, "split_punctuation": True, "epochs": 1, "steps_per_epoch": 200}
    valid = pretrain(out=tmp_path, tasks=BOTH, lr=0.005, **SMALL, **settings)["valid"]
    assert valid["mood"]["macro_f1"] == valid["names"]["entity_f1"] == 1
    assert (valid["mood"]["examples"], valid["names"]["entities"]) == (6, 15)
    model = load_model(tmp_path)
    assert model.predict("A rude keeper.", "mood")["label"] == "bad"
    (entity,) = model.predict("The ferry  left New\tHaven at noon.", task="names")["entities"]
    offsets = {"start": 16, "end": 25, "start_word": 3, "end_word": 5}
    assert entity == {"type": "place", "text": "New\tHaven", **offsets}
    with pytest.raises(LmbucketError, match="tasks mood, names; choose one with --task"):
        model.predict("a")


@pytest.mark.parametrize("init", ["distilbert-hub", None])
def test_a_paused_run_with_dropout_ends_at_the_same_weights(init, tmp_path):
    tasks = BOTH | {"relevance": {"train": SAMPLES / "relevance.tsv"}}
    model = {"init": FIXTURES / init} if init else {"model": "xlm-roberta", "heads": 2, **SMALL}
    settings = {"tasks": tasks, "epochs": 2, "max_length": 8, **model, "batch_size": 8}
    unbroken = pretrain(out=tmp_path / "unbroken", **settings)
    for steps in (3, 12):
        pretrain(out=tmp_path / "paused", max_steps=steps, **settings)
    assert pretrain(out=tmp_path / "paused", **settings)["valid"] == unbroken["valid"]
    np.testing.assert_equal(weights_in(tmp_path / "paused"), weights_in(tmp_path / "unbroken"))
    heads = load_model(tmp_path / "paused").block.config.all_classifiers
    dense = "relu" if init else "tanh"
    assert [heads[name].activation for name in tasks] == [dense, None, dense]


def test_a_changed_label_stops_a_resume(tmp_path):
    one_step(tmp_path, "text,label\na,x\nb,y\n")
    with pytest.raises(LmbucketError, match="other data"):
        one_step(tmp_path, "text,label\na,y\nb,x\n")


@pytest.mark.parametrize("name", ["gpt", "roberta"])
def test_a_run_of_format_1_keeps_its_bias_or_its_head_and_separator(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    fixture = FIXTURES / "transformer-runs-v1"
    recorded = json.loads((fixture / "expected.json").read_text())[name]
    run = shutil.copytree(fixture / name, tmp_path / "run")
    command = train if name == "gpt" else pretrain
    command(out=run, max_steps=4, **recorded["settings"])
    (valid,) = command(out=run, **recorded["settings"])["valid"].values()
    assert valid["loss"] == pytest.approx(recorded["loss"], rel=1e-4)
    model, pair = load_model(run), ("who cleans", "the lamp")
    score = model.score("the sun").logprob if name == "gpt" else model.relevance([pair])[0]
    assert score == pytest.approx(recorded["score"], rel=1e-4)
    with pytest.raises(LmbucketError, match=r"decoder\.bias" if name == "gpt" else "dense layer"):
        model.export(tmp_path / "exported", "hf")
    assert not (tmp_path / "exported").exists()


def test_a_model_of_format_3_opens_and_its_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    fixture = FIXTURES / "classifiers-run-v3"
    recorded = json.loads((fixture / "expected.json").read_text())
    answer = load_model(fixture / "run").predict("We loved the soup.", "mood")
    assert answer["probabilities"] == pytest.approx(recorded["probabilities"], rel=1e-4)
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    valid = pretrain(out=run, **recorded["settings"])["valid"]
    assert {name: valid[name]["loss"] for name in valid} == pytest.approx(
        recorded["loss"], rel=1e-4
    )


def test_a_trained_head_is_kept_only_for_its_name_and_labels(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    start = make_classifier("distilbert texts", tmp_path / "start")
    before = weights_in(start)

    def fine_tuned(name, labels):
        data = tmp_path / f"{name}-{labels[0]}.csv"
        data.write_text("text,label\n" + "".join(f"bees,{label}\n" for label in labels))
        tasks = {name: {"kind": "classification", "train": data}}
        pretrain(out=data.with_suffix(""), init=start, tasks=tasks, max_steps=1)
        block = load_model(data.with_suffix("")).block
        after, (head,) = get_weights(block), block.config.classifiers
        assert after["bert.word_embed.0.weight"] == pytest.approx(
            before["bert.word_embed.0.weight"], abs=1e-3
        )
        moved = after["classifiers.0.dense.weight"] - before["classifiers.0.dense.weight"]
        return head.name, head.labels, np.abs(moved).max() < 1e-3

    kept = ("classification", ("low", "mid", "high"), True)
    assert fine_tuned("classification", ["mid", "low"]) == kept
    assert fine_tuned("classification", "cba") == ("classification", ("a", "b", "c"), False)
    assert fine_tuned("other", ["low", "mid", "high"]) == ("other", ("high", "low", "mid"), False)
    assert "the head classification is left out" in caplog.text


def test_a_cross_encoders_head_does_not_outlive_the_training_of_a_tagger(tmp_path):
    start = make_classifier("xlm-roberta score", tmp_path / "start")
    pretrain(out=tmp_path / "run", init=start, tasks={"names": ENTITIES}, max_steps=1)
    with pytest.raises(LmbucketError, match="relevance head was never trained"):
        load_model(tmp_path / "run").relevance([("bees", "honey")])


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("label,text,text_b\n=x,a,b\n 1 ,a,c\n", {}),
        ("p;h;gold\na;b;=x\na;c;1\n", {"text": "p", "text_b": "h", "label": "gold"}),
        ("a\tb\t=x\na\tc\t1\n", {"header": False, "text_b": "text_b"}),
        ('[{"text":"a","text_b":"b","label":"=x"}, {"text":"a","text_b":"c","label":1}]', {}),
    ],
)
def test_pairs_are_read_under_any_names_and_are_then_required(text, task, tmp_path):
    model = one_step(tmp_path, text, **task)
    first, second = model.predict([("a", "b"), {"text": "a", "text_b": "c"}])
    assert list(first["probabilities"]) == ["1", "=x"] and first != second
    with pytest.raises(LmbucketError, match="text 2 has one text, and 'mine' was trained on pairs"):
        model.predict([("a", "b"), "a"])


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        ("text,label\na,x\nb,y\n", {"valid": "text,label\na,x\nb,Y\n"}, "line 3: training never"),
        ("a\tO\nb\tB-x\n", {"kind": "tagging", "valid": "a\tI-x\n"}, "never saw.*'I-x'"),
        ("text,text_b,label\na,b,x\nb,a,y\n", {"valid": "text,label\na,x\n"}, "trained on pairs"),
        ("text,label\na,x\nb,\n", {}, "line 3: its label is empty"),
        ("text,label\na,1\nb,0\nc,1\nTotal,2\n", {}, "line 5: .* a row of totals"),
        ('{"text": "a", "label": NaN}', {}, "label nan is not text"),
        ("text,label\na,x\nb,x\n", {}, "has the label 'x'"),
        ("a,x\nb,y\n", {}, "--no-header"),
        ("7,a,x\n8,b,y\n", {"header": False}, "into 2 cells"),
        ("text,label\na,x\n", {"text_b": "other"}, "no header names"),
        ("text,label\na,x\n", {"label": "text"}, "one column twice"),
        ("a,x\n", {"header": False, "label": "gold"}, "no use of label"),
        ("text,label\na,x\n", {"tags": "label"}, "no use of tags"),
        ("word\ttag\n", {"kind": "tagging"}, "no sentences|no text|empty"),
    ],
)
def test_mistakes_end_with_their_cause(text, task, message, tmp_path):
    with pytest.raises(LmbucketError, match=message):
        one_step(tmp_path, text, **task)


def test_labels_that_differ_only_in_spelling_get_a_warning(tmp_path, caplog):
    one_step(tmp_path, "text,label\na,1\nb,0\nc,1.0\n")
    assert "both '1' and '1.0'" in caplog.text


def test_a_new_head_needs_a_weight_and_a_name_of_its_own(tmp_path):
    idle = {"mood": REVIEWS | {"weight": 0}, "names": ENTITIES | {"weight": 1}}
    for tasks, message in ((idle, "no weight"), ({"relevance": REVIEWS}, "rename it")):
        with pytest.raises(LmbucketError, match=message):
            pretrain(out=tmp_path, tasks=tasks, **SMALL)
