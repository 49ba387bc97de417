"""`predict` and `embed`: one answer for each record, in order, whatever form the input has."""

import io
import json

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, Model, load_model
from lmbucket.models.folder import save_model
from lmbucket.tokenization.tagged_words import word_spans
from tests.bert_support import NAMES, TOKENIZER, TOPIC, tiny_network
from tests.hub_variants import FIXTURES
from tests.inference.models import random_model

TEXTS = ["w1 w2 w3", "", "w4", "w5 " * 40]
RECORDS = [{"text": text} for text in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_model(folder, Model(tiny_network(classifiers=(TOPIC, NAMES)), TOKENIZER))
    return folder


@pytest.fixture
def asked(cli, folder, tmp_path):
    def ask(name, text, *flags):
        (tmp_path / name).write_text(text)
        outcome = cli("predict", folder, tmp_path / name, "--json", *flags)
        return outcome.err if outcome.code else list(map(json.loads, outcome.out.splitlines()))

    return ask


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.txt", "\n".join(TEXTS), []),
        ("a.jsonl", "\n" + "\n\n".join(map(json.dumps, RECORDS)), []),
        ("a.json", json.dumps(TEXTS), []),
        ("a.csv", "text\n" + "\n".join(TEXTS), []),
        ("a.csv", "id,Body\n" + "".join(f"1,{text}\n" for text in TEXTS), ["--field", "body"]),
        ("a.tsv", "".join(f"{text}\t1\n" for text in TEXTS), ["--no-header"]),
    ],
)
def test_each_record_gets_the_answer_that_it_gets_alone(
    name, text, flags, asked, folder, cli, tmp_path
):
    model = load_model(folder)
    labelled = asked(name, text, "--task", "topic", *flags)
    assert [answer["text"] for answer in labelled] == TEXTS
    for answer, alone in zip(labelled, TEXTS, strict=True):
        assert answer["probabilities"] == pytest.approx(
            model.predict(alone, "topic")["probabilities"]
        )
    tagged = asked(name, text, "--task", "names", *flags)
    assert [answer["tags"] for answer in tagged] == [
        model.predict(t, "names")["tags"] for t in TEXTS
    ]
    assert [len(answer["tags"]) for answer in tagged] == [3, 0, 1, 40]
    outcome = cli("embed", folder, tmp_path / name, "--out", tmp_path / "v.npy", *flags)
    assert "1 of 4 texts were cut to 32 tokens" in outcome.err
    np.testing.assert_allclose(
        np.load(tmp_path / "v.npy"), list(map(model.embed, TEXTS)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.conll", "w1 w2\tO\nw3\tO\n", []),
        ("a.txt", "1\tw1 w2\t_\n2\tw3\t_\n", ["--format", "conll", "--field", "2"]),
        ("a.jsonl", '{"words": ["w1 w2", "w3"]}', []),
        ("a.jsonl", '{"tokens": ["w1 w2", "w3"]}', ["--field", "tokens"]),
    ],
)
def test_words_that_come_divided_stay_so(name, text, flags, asked):
    (answer,) = asked(name, text, "--task", "names", *flags)
    if "jsonl" not in name:  # a classifier reads the sentence without its tags
        assert [row["text"] for row in asked(name, text, "--task", "topic", *flags)] == ["w1 w2 w3"]
    assert answer["words"] == ["w1 w2", "w3"] and answer["entities"]
    for entity in answer["entities"]:
        words = answer["words"][entity["start_word"] : entity["end_word"]]
        assert answer["text"][entity["start"] : entity["end"]] == entity["text"] == " ".join(words)


def test_a_second_text_is_read_wherever_it_is_given(asked, folder):
    expected = load_model(folder).predict([("w1", "w2")], "topic")[0]["probabilities"]
    for text, flags in [
        ("text,text_b\nw1,w2\n", []),
        ("b,text\nw2,w1\n", ["--field-b", "b"]),
        ("w1,w2,a\n", ["--no-header", "--field-b", "text_b"]),
    ]:
        assert asked("a.csv", text, "--task", "topic", *flags)[0]["probabilities"] == expected


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("a.tsv", "w1\tw2\n", ["--task", "topic", "--no-header"], "may be a label or more text"),
        ("a.txt", "w1\tO\n", ["--task", "names"], "may be a sentence, or a word with its tag"),
        ("a.txt", "w1\n", ["--task", "topic", "--field-b", "b"], "plain text"),
        ("a.jsonl", '{"body": "w1"}', ["--task", "names"], "has no text or words"),
        ("a.jsonl", '{"text": 3}', ["--task", "topic"], "line 1: 3 is not text"),
        ("a.txt", "w1\n", ["--task", "topics"], "did you mean 'topic'"),
        ("a.txt", "w1\n", ["--task", "masked_words"], "no classifier for masked_words"),
        ("a.conll", "w1\n", ["--task", "topic", "--field-b", "b"], "holds no pairs"),
    ],
)
def test_input_with_two_readings_or_none_is_refused(name, text, flags, message, asked):
    assert message in asked(name, text, *flags)


def test_a_users_text_stays_text_in_the_columns(cli, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("=w1\x1b[2J\tw2\n"))
    assert cli("predict", folder, "--task", "topic").out.split("\t")[2] == " =w1\\x1b[2J w2\n"


def test_a_failed_embedding_leaves_the_earlier_file(cli, folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "w1"}\n{"text": 1}\n')
    (tmp_path / "v.npy").write_text("earlier")
    assert cli("embed", folder, tmp_path / "a.jsonl", "--out", tmp_path / "v.npy").code == 2
    assert (tmp_path / "v.npy").read_text() == "earlier"
    assert ".npy" in cli("embed", folder, tmp_path / "a.jsonl", "--out", tmp_path / "a.jsonl").err


def test_the_default_vector_is_the_mean_of_gluons_features(folder):
    from lmbucket.backend import mx

    model = load_model(folder)
    features = model.block(*map(mx.nd.array, ([[2, 6, 7, 3]], [[0] * 4], [4]))).asnumpy()
    np.testing.assert_allclose(model.embed(["w1 w2"]), features.mean(axis=1), atol=1e-5)
    assert model.embed([]).shape == (0, 8) and model.predict([], "names") == []
    for wrong in ([("w1", "w2")], [None], folder, {"text": ["w1"]}):
        with pytest.raises(LmbucketError, match=r"not text|list of texts"):
            model.embed(wrong)
    with pytest.raises(LmbucketError, match="True or False"):
        model.embed("w1", normalize="False")
    with pytest.raises(LmbucketError, match="needs a BERT"):
        LoadedModel(random_model()).embed("a")


def test_a_raw_text_is_divided_as_bert_divides_it():
    tokenizer, text = (
        load_model(FIXTURES / "bert-hub").tokenizer,
        "Émile's 東京, $5 (cafe\u0301s) 3€",
    )
    words = [text[start:end] for start, end in word_spans(text, tokenizer)]
    assert words == ["Émile", "'", "s", "東", "京", ",", "$", "5", "(", "cafe\u0301s", ")", "3€"]
    assert sum(tokenizer.encode_batch(words), []) == tokenizer.encode(text)  # noqa: RUF017
