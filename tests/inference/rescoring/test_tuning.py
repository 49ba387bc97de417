import json

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, load_model
from lmbucket.inference.rescoring.judging import judges_of
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import RescoreOptions
from tests.inference.models import KINDS, logprob, random_model
from tests.training.support import ROOT

RNG = np.random.default_rng(0)
TEXTS = [
    [" ".join([*"ab"[: n % 3], *RNG.choice([*"abcdef"], 6)]) for _ in range(4)] for n in range(60)
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_gives_the_scores_of_each_text_alone(kind, monkeypatch):
    monkeypatch.setattr("lmbucket.models.decoders.sliding_window._PASS_TOKENS", 30)
    model = LoadedModel(random_model(kind))
    texts = [*TEXTS[0], *TEXTS[2], *TEXTS[2], "a", "a b", "a b <eos> c", "a b " * 20, "a b " * 21]
    (ranked,) = model.rescore({0: [(text, 0) for text in texts]}).lists
    assert [one.logprob for one in ranked] == pytest.approx(
        [model.score(one.text).logprob for one in ranked], 1e-5
    )


@pytest.mark.parametrize("kind", ["lstm", "gpt", "llama"])
def test_a_shared_beginning_is_read_and_predicted_once(kind, monkeypatch):
    model, predicted = LoadedModel(random_model(kind)), []
    head = model.scorer()._runner.head
    score = head.score
    monkeypatch.setattr(
        head, "score", lambda rows, labels: predicted.extend(labels) or score(rows, labels)
    )
    model.rescore({0: [("a b c", 0), ("a b d", 0), ("a b c", 0), ("a b", 0)]})
    assert len(predicted) == 7  # a, b; c, d and the end; and an end after each of c and d


def test_a_second_model_and_a_feature_are_found(loaded):
    other = LoadedModel(random_model("gpt"))
    features = RNG.normal(size=(60, 4))
    lists = {
        n: [
            (t, RNG.normal() - 10, {"tm": f, "idle": 1})
            for t, f in zip(own, features[n], strict=True)
        ]
        for n, own in enumerate(TEXTS)
    }
    right = {
        n: max(own, key=lambda one: other.score(one[0]).logprob - 3 * one[2]["tm"])[0]
        for n, own in lists.items()
    }
    alone = loaded.rescore(lists, tune_on=right, tune_features=False)
    result = loaded.rescore(lists, tune_on=right, also=[other])
    assert result.tuned["after"] < 0.03 and alone.tuned["after"] > 0.3 and not alone.weights
    assert result.weights["tm"] / result.weights["lm2"] == pytest.approx(-3, 0.25)
    given = {name: getattr(result, name) for name in ("lm_weight", "length_bonus", "weights")}
    again = loaded.rescore(lists, also=[other], **given).best
    assert [one.score for one in again] == pytest.approx([one.score for one in result.best])
    with pytest.raises(LmbucketError, match="unknown weight 'lm3'"):
        loaded.rescore(lists, weights={"lm3": 1})


@pytest.mark.parametrize("metric", ["cer", "bleu", "chrf"])
def test_each_metric_is_that_of_its_library(metric, loaded, model):
    sacrebleu = pytest.importorskip("sacrebleu")
    lists = {n: [(text, 0) for text in own] for n, own in enumerate(TEXTS)}
    right = [max(own, key=lambda text: logprob(model, text)) for own in TEXTS]
    tuned = loaded.rescore(lists, tune_on=dict(enumerate(right)), metric=metric).tuned
    first = [own[0] for own in TEXTS]
    if metric == "cer":
        from rapidfuzz.distance.Levenshtein import distance

        expected = sum(map(distance, first, right)) / len("".join(right))
    else:
        expected = getattr(sacrebleu, f"corpus_{metric}")(first, [right]).score
    assert tuned["before"] == pytest.approx(expected)
    assert tuned["after"] == pytest.approx(0 if metric == "cer" else 100)
    assert 0 < tuned["gain_interval"][0] < tuned["gain"] < tuned["gain_interval"][1]


def test_the_interval_is_that_of_a_paired_difference():
    lists = read_nbest({n: [("a", 0), ("b", 0)] for n in range(400)})
    right = {n: "b" if n < 210 else "a" for n in range(400)}
    judge = judges_of(lists, right, RescoreOptions()).chosen
    found = judge.comparison(np.tile([1.0, 0], 400), np.tile([0.0, 1], 400))
    assert found["gain"] == pytest.approx(0.05)
    assert found["gain_interval"] == pytest.approx((0.05 - 0.098, 0.05 + 0.098), abs=0.012)


def test_a_gain_from_the_length_bonus_is_not_the_models(loaded, cli, folder, write):
    lists = {n: [(own[0][:-2], -1.0), (own[0], -1.1)] for n, own in enumerate(TEXTS)}
    right = {n: own[0] for n, own in enumerate(TEXTS)}
    deletions = len(TEXTS) / sum(len(text.split()) for text in right.values())
    tuned = loaded.rescore(lists, tune_on=right).tuned
    assert (tuned["before"], tuned["no_model"], tuned["after"]) == (deletions, 0, 0)
    for bonus, expected in ((0, deletions), (0.2, 0)):
        result = loaded.rescore(lists, references=right, lm_weight=1, length_bonus=bonus)
        assert result.measured["no_model"] == expected
    nbest = write("n", "0 ||| a ||| -1\n0 ||| a b ||| -1.1\n")
    assert (
        "with no model 0.00%" in cli("rescore", folder, nbest, "--tune-on", write("r", "a b")).err
    )


def test_weights_that_suit_only_their_own_lists_fail_held_out(loaded):
    # The longer text is right in the first half, and the shorter in the second.
    lists = {n: [("a", -1.0), ("a b c", -1.0)] for n in range(4)}
    tuned = loaded.rescore(lists, tune_on={0: "a b c", 1: "a b c", 2: "a", 3: "a"}).tuned
    assert (tuned["after"], tuned["held_out"]) == (4 / 8, 8 / 8)


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_short_and_empty_texts_count_as_in_sacrebleu(metric):
    sacrebleu = pytest.importorskip("sacrebleu")
    texts = ["", "a", "The sun, it's warm.", "b c d e f g", "a long text for nothing"]
    right = ["a b", "a b c", "The sun is warm.", "b c d e", "ab"]
    lists = read_nbest({n: [(text, 0)] for n, text in enumerate(texts)})
    judge = judges_of(lists, dict(enumerate(right)), RescoreOptions(metric=metric)).chosen
    expected = getattr(sacrebleu, f"corpus_{metric}")(texts, [right]).score
    assert 0 < judge.figure(np.zeros(5)) == pytest.approx(expected)


def test_nonsense_does_not_win_by_being_unknown():
    model = random_model()
    model.block.decoder.bias.data()[1] += 6
    (ranked,) = LoadedModel(model).rescore({0: [("xqzt wvvk", 0), ("a b", 0)]}).lists
    assert ranked[0].text == "a b" and ranked[1].logprob > ranked[0].logprob


def test_lists_that_hold_references_tune_themselves_or_others(folder, write, cli):
    def array(name, part):
        return write(
            name, json.dumps([{"input": own, "score": [0] * 4, "output": own[1]} for own in part])
        )

    dev, test = array("dev.json", TEXTS[:20]), array("test.json", TEXTS[20:])
    said = {
        cli("rescore", folder, test, *how).err
        for how in (["--tune-on", dev], ["--tune-nbest", dev])
    }
    assert len(said) == 1 and all(
        n in min(said) for n in ("20 tuning", "40 reference", "bootstrap")
    )
    assert "40 tuning" in cli("rescore", folder, test, "--tune-on", test).err


def test_a_stored_graph_rescores_too():
    model = load_model(ROOT / "tests" / "fixtures" / "own-v1")
    (best,) = model.rescore({0: [("the sun", 0)]}).best
    assert best.logprob == pytest.approx(model.score("the sun").logprob)
