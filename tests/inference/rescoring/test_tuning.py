import json

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, load_model
from lmbucket.inference.rescoring.metrics import Judge
from lmbucket.inference.rescoring.nbest import read_nbest
from tests.inference.models import KINDS, logprob, random_model
from tests.training.support import ROOT

RNG = np.random.default_rng(0)
TEXTS = [
    [" ".join([*"ab"[: n % 3], *RNG.choice([*"abcdef"], 6)]) for _ in range(4)] for n in range(60)
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_gives_the_scores_of_each_text_alone(kind, monkeypatch):
    monkeypatch.setattr("lmbucket.models.gpt.runner._GROUP_TOKENS", 30)
    model = LoadedModel(random_model(kind))
    texts = [*TEXTS[0], *TEXTS[2], *TEXTS[2], "a", "a b", "a b <eos> c", "a b " * 20, "a b " * 21]
    (ranked,) = model.rescore({0: [(text, 0) for text in texts]}).lists
    assert [one.logprob for one in ranked] == pytest.approx(
        [model.score(one.text).logprob for one in ranked], 1e-5
    )


@pytest.mark.parametrize("kind", ["lstm", "gpt"])
def test_a_shared_beginning_is_read_and_predicted_once(kind, monkeypatch):
    model, predicted = LoadedModel(random_model(kind)), []
    runner = model.scorer()._runner
    score = runner.score
    monkeypatch.setattr(
        runner, "score", lambda rows, labels: predicted.extend(labels) or score(rows, labels)
    )
    model.rescore({0: [("a b c", 0), ("a b d", 0), ("a b c", 0), ("a b", 0)]})
    assert len(predicted) == 7  # a, b; c, d and the end; and an end after each of c and d


def test_a_second_model_and_a_feature_are_found(loaded):
    other = LoadedModel(random_model("gpt"))
    features = RNG.normal(size=(60, 4))
    lists = {
        n: [(t, RNG.normal(), {"tm": f, "idle": 1}) for t, f in zip(own, features[n], strict=True)]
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
    found = Judge(lists, right, "wer").comparison(np.tile([1.0, 0], 400), np.tile([0.0, 1], 400))
    assert found["gain"] == pytest.approx(0.05)
    assert found["gain_interval"] == pytest.approx((0.05 - 0.098, 0.05 + 0.098), abs=0.012)


def test_the_model_may_see_another_case(loaded, model):
    (best,) = loaded.rescore({0: [("A B", 0)]}, case="lower").best
    assert best.text == "A B" and best.logprob == pytest.approx(logprob(model, "a b"), 1e-5)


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
