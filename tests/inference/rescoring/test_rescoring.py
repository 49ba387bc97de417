import gzip
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import Hypothesis
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.references import read_references
from lmbucket.inference.rescoring.tuning import best_weights
from tests.inference.models import logprob

SAMPLES = Path(__file__).parents[3] / "data" / "samples"
MOSES = (
    "0 ||| a café ||| LM0= -1 TM0= -2 -3 ||| -1.5\n"
    "0 |||  ||| LM0= -1 ||| -3e0\n"
    "1 ||| c d e ||| LM0= -1 ||| -2 ||| 0-0 1-1\n"
    "1 ||| c ||| -4\n"
)
LISTS = {
    0: [Hypothesis("a café", -1.5), Hypothesis("", -3)],
    1: [Hypothesis("c d e", -2), Hypothesis("c", -4)],
}
FLAT = "\n".join(
    json.dumps({"id": str(key), "text": one.text, "score": one.score})
    for key, own in LISTS.items()
    for one in own
)
NESTED = "\n".join(
    json.dumps({"id": key, "hypotheses": [vars(one) for one in own]}) for key, own in LISTS.items()
)


@pytest.mark.parametrize(
    "content",
    [
        MOSES,
        FLAT,
        NESTED,
        NESTED.replace('"id": 1', '"id": 1.0'),
        MOSES.replace("\n", "\r\n\r\n").encode("utf-16"),
        gzip.compress(MOSES.replace("\n", "\r").encode("utf-8-sig"), mtime=0),
        unicodedata.normalize("NFD", MOSES).replace(" ", "\xa0\t"),
    ],
)
def test_every_form_gives_the_same_lists(content, write):
    assert read_nbest(write("lists", content)) == LISTS


def test_the_samples_agree():
    lists = read_nbest(SAMPLES / "nbest.txt")
    assert lists == read_nbest(SAMPLES / "nbest.jsonl")
    assert len(read_references(SAMPLES / "references.txt", list(lists))) == len(lists)


@pytest.mark.parametrize(
    "line",
    [
        "just words",
        "2 ||| a",
        "2 ||| a ||| LM0= -1",
        "2 ||| a ||| x ||| nan",
        " ||| a ||| x ||| 1",
        "-1.5 ||| x ||| a ||| 2",
        "2 || a ||| x ||| -1",
        "2 ||| a || x ||| -1",
        "2 ||| a | x ||| -1",
        "2 ||| a LM0= -1 ||| -1",
        "2 ||||| LM0= -1 ||| -1",
        "2 |||| a ||| x ||| -1",
        '{"id": 2, "text": "a"',
        '{"id": 2, "text": "a"}',
        '{"text": "a", "score": 1}',
        '{"id": [2], "text": "a", "score": 1}',
        '{"id": 2, "text": null, "score": 1}',
        '{"id": 2, "text": "\\ud800", "score": 1}',
        '{"id": 2, "text": "a", "score": true}',
        '{"id": 2, "hypotheses": []}',
    ],
)
def test_a_malformed_line_is_named(line, cli, folder, write):
    before = FLAT + "\n" if line.startswith("{") else MOSES
    outcome = cli("rescore", folder, write("lists.txt", before + line))
    assert (outcome.code, outcome.out) == (2, "")
    assert "lists.txt, line 5" in outcome.err


def test_bars_that_belong_to_the_text_are_kept(write):
    content = "0 ||| a|DT b|NN |0-1| ||| -1\n0 ||| x= 1 || y ||| ||| -2\n0||||||LM0= -3|||-3\n"
    texts = [one.text for one in read_nbest(write("lists.txt", content))[0]]
    assert texts == ["a|DT b|NN |0-1|", "x= 1 || y", ""]


@given(st.lists(st.sampled_from(["|||", " ", "0", "-1", "a", "{", "}", '"id"', ":", "\n", "["])))
def test_any_file_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_text("".join(pieces))
    for read in (read_nbest, lambda path: read_references(path, [0])):
        try:
            assert read(path)
        except LmbucketError as error:
            assert "fuzzed" in str(error)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_tuning_recovers_planted_weights_in_any_unit(unit):
    generator = np.random.default_rng(0)
    features = [generator.normal(size=(generator.integers(1, 9), 3)) for _ in range(150)]
    errors = [(own @ [1, 0.5, -0.8] < (own @ [1, 0.5, -0.8]).max()).astype(int) for own in features]
    sizes = np.array(list(map(len, errors)))

    def cost(scores):
        parts = np.split(scores, np.cumsum(sizes)[:-1])
        return sum(wrong[own.argmax()] for wrong, own in zip(errors, parts, strict=True))

    weights = best_weights(np.concatenate(features) * [unit, 1, 1], sizes, cost)
    assert weights == pytest.approx((1, 0.5 * unit, -0.8 * unit), rel=0.2)


def test_scores_are_mixed_as_documented(cli, folder, model, write):
    flags = ["--lm-weight", 0.3, "--length-bonus", 2, "--json"]
    lines = cli("rescore", folder, write("lists", MOSES), *flags, "--all").out.splitlines()
    found = [json.loads(line) for line in lines]
    for key, own in LISTS.items():
        mixed = {
            h.text: h.score + 0.3 * logprob(model, h.text) + 2 * len(h.text.split()) for h in own
        }
        ranked = {one["text"]: one["score"] for one in found if one["id"] == key}
        assert ranked == pytest.approx(mixed, abs=1e-4)
        assert list(ranked) == sorted(mixed, key=mixed.get, reverse=True)
    assert cli("rescore", folder, write("lists", MOSES), *flags).out.splitlines() == lines[::2]
    assert cli("rescore", folder, write("lists", MOSES), "--lm-weight", 0).out == "a café\nc d e\n"
    again = cli("rescore", folder, write("lists", MOSES), "--lm-weight", 0, "--all").out
    assert read_nbest(write("again", again)) == LISTS


def test_weights_tuned_on_some_lists_mend_others(cli, folder, model, loaded, write):
    def lists(pairs):
        # The first pass cannot tell them apart, and lists the model's favourite last.
        ordered = [sorted(pair, key=lambda text: logprob(model, text)) for pair in pairs]
        nbest = {n: [(worse, 0), (better, 0)] for n, (worse, better) in enumerate(ordered)}
        return nbest, {n: better for n, (_, better) in enumerate(ordered)}

    tuning, truth = lists([("a b", "a c"), ("d e", "d f")])
    nbest, references = lists([("b a", "b f"), ("e c", "e d"), ("f a", "f b")])
    result = loaded.rescore(nbest, tune_on=truth, tune_nbest=tuning, references=references)
    assert result.tuning_wer == {"lists": 2, "words": 4, "before": 0.5, "after": 0, "oracle": 0}
    assert result.wer == {"lists": 3, "words": 6, "before": 0.5, "after": 0, "oracle": 0}
    assert [best.text for best in result.best] == list(references.values())

    outcome = cli("rescore", folder, write("n", MOSES), "--tune-on", write("r", "a café\nc d\n"))
    assert "before 25.00%, after 25.00%, oracle 25.00%" in outcome.err
    assert len(outcome.out.splitlines()) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"lm_weight": float("inf")},
        {"lm_weight": 1, "tune_on": {0: "a"}},
        {"tune_nbest": {}},
        {"format": "moses"},
        {"references_by": "line"},
        {"references_by": "line", "references": {0: "a"}},
        {"bleu_tokenizer": "zh"},
        {"shared_ids": "merge"},
    ],
)
def test_bad_settings_are_named(options, loaded):
    with pytest.raises(LmbucketError, match=next(iter(options)).replace("_", ".")):
        loaded.rescore({0: [("a", 0)]}, **options)
