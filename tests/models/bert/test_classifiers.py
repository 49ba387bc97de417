"""The heads of classification and tagging tasks: their gradients and their metrics."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lmbucket import LoadedModel, Model
from lmbucket.backend import mx
from lmbucket.batching.pairs.example_streams import ExampleStream
from lmbucket.batching.pairs.examples import LabelledText, TextExamples, WordExamples
from lmbucket.models.bert.metrics import entity_scores, macro_f1
from lmbucket.models.weights import get_weights, set_weights
from lmbucket.text.conll import Sentence
from lmbucket.text.lines import Line
from tests import stand_in
from tests.bert_support import NAMES, TOKENIZER, TOPIC
from tests.models.bert.test_task import CPU, assert_close, gradients, measured, task_for

GENERATOR = np.random.default_rng(0)
WORDS = [
    [f"w{n}" for n in GENERATOR.integers(30, size=size)] for size in GENERATOR.integers(1, 25, 13)
]
TAGS = [GENERATOR.choice(NAMES.labels, len(words)).tolist() for words in WORDS]
LABELS = GENERATOR.choice(TOPIC.labels, len(WORDS)).tolist()
FAMILIES = {
    "pooler": {"classifiers": (TOPIC, NAMES)},
    "tanh": {"classifiers": (NAMES, replace(TOPIC, activation="tanh")), "roberta": True},
    "relu": {"classifiers": (replace(TOPIC, activation="relu"), NAMES), "roberta": True},
}


def stream(head, max_length=32, batch_size=16):
    if head == "topic":
        rows = [
            LabelledText(" ".join(w), None, label, "")
            for w, label in zip(WORDS, LABELS, strict=True)
        ]
        examples, labels = TextExamples(rows, TOKENIZER, max_length, 1), TOPIC.labels
    else:
        rows = [Sentence(*row, Line("", Path(), 1)) for row in zip(WORDS, TAGS, strict=True)]
        examples, labels = WordExamples(rows, TOKENIZER, max_length), NAMES.labels
    sizes = {"batch_size": batch_size, "max_length": max_length}
    return ExampleStream(examples, head, labels, TOKENIZER, shuffle=False, **sizes)


@pytest.mark.parametrize("head", ["topic", "names"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_give_the_stock_gradients(family, head):
    batch = stream(head).batch_at(0)
    packed, stock = (task_for(use_kernels=on, **FAMILIES[family]) for on in (True, False))
    found, expected = (task.accumulate(batch, CPU, {head: 0.3}, 0) for task in (packed, stock))
    assert found == pytest.approx(expected, rel=1e-5)
    assert_close(gradients(packed), gradients(stock))
    moved = {
        name.split(".")[1]
        for name, own in gradients(packed).items()
        if own.any() and "classifiers" in name
    }
    assert moved == {str([own.name for own in FAMILIES[family]["classifiers"]].index(head))}


@pytest.mark.parametrize(
    ("family", "head"), [("pooler", "topic"), ("tanh", "topic"), ("relu", "names")]
)
def test_the_gradient_under_dropout_matches_finite_differences(family, head):
    batch, task = stream(head).batch_at(0), task_for(classifier_dropout=0.4, **FAMILIES[family])
    loss = task.accumulate(batch, CPU, {head: 1.0}, 7)[head]
    found, weights = gradients(task), get_weights(task.block)
    assert abs(loss - task.measure(batch, CPU)["label_nll"]) > 1e-2
    norm = np.sqrt(sum((own**2).sum() for own in found.values()))
    losses = []
    for step in (2e-3, -2e-3):
        set_weights(task.block, {n: w + step * found[n] / norm for n, w in weights.items()}, "")
        losses.append(task.accumulate(batch, CPU, {head: 0.0}, 7)[head])
    assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize(("batch_size", "ranks"), [(16, 1), (2, 3)])
def test_metrics_are_those_of_the_answers_though_sentences_are_cut_into_windows(batch_size, ranks):
    task = task_for(max_length=9, **FAMILIES["pooler"])
    model = LoadedModel(Model(task.block, TOKENIZER))
    chosen = [answer["tags"] for answer in model.predict(WORDS, "names")]
    hits = np.concatenate(chosen) == np.concatenate(TAGS)
    found = measured(task, stream("names", 9, batch_size), ranks)
    expected = {"accuracy": hits.mean(), **entity_scores(chosen, TAGS), "words": len(hits)}
    assert found.pop("loss") > 0 and found == pytest.approx(expected) and found["entity_f1"] > 0

    answers = model.predict([" ".join(words) for words in WORDS], "topic")
    found = measured(task, stream("topic", 9, batch_size), ranks)
    rows = list(zip(answers, LABELS, strict=True))
    assert found["accuracy"] == np.mean([answer["label"] == label for answer, label in rows])
    chances = [answer["probabilities"][label] for answer, label in rows]
    assert found["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)


def test_macro_f1_by_hand():
    # Label 0 has an F1 of 2/3, 1 of 1/2, and 3, which is only ever chosen, of 0. Nothing names 2.
    chosen, labels = np.array([0, 1, 1, 3]), np.array([0, 0, 1, 1])
    assert macro_f1(chosen, labels) == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


@pytest.mark.parametrize("head", ["topic", "names"])
def test_a_device_gives_the_cpus_gradients_and_vectors(head, monkeypatch):
    stand_in.install(monkeypatch)
    batch, device = stream(head).batch_at(0), mx.cpu(1)
    on_cpu, on_device = (task_for([ctx], **FAMILIES["tanh"]) for ctx in (CPU, device))
    expected = on_cpu.accumulate(batch, CPU, {head: 0.3}, 0)[head]
    found = on_device.accumulate(batch, device, {head: 0.3}, 0)[head]
    assert found.asscalar() == pytest.approx(expected, rel=1e-5)
    assert_close(gradients(on_device), gradients(on_cpu))
    texts, pooling = ["w1 w2", "w3"], "cls" if head == "topic" else "mean"
    vectors = [
        LoadedModel(Model(task.block, TOKENIZER), ctx).embed(texts, pooling=pooling)
        for task, ctx in ((on_cpu, CPU), (on_device, device))
    ]
    np.testing.assert_allclose(*vectors, atol=1e-5)
