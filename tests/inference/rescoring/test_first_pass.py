"""What the first pass's numbers mean, and how far a model may outweigh them."""

import json
import math

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import ListOptions
from tests.inference.models import logprob, random_model

AS_WRITTEN = ListOptions(first_pass="score")


def scores(lists):
    return [hypothesis.score for hypothesis in lists.hypotheses()]


def test_fairseqs_score_is_the_sum_of_its_tokens_in_nats(write):
    path = write("out", "H-0\t-0.2\ta b c d e\nP-0\t" + " ".join(["-0.2"] * 6))
    assert scores(read_nbest(path)) == pytest.approx([math.log(2**-1.2)])
    assert scores(read_nbest(path, AS_WRITTEN)) == [-0.2]


@pytest.mark.parametrize(
    "content",
    [
        "H-0\t-1\ta b c\nP-0\t-1 -1 -1 -1\nH-0\t-1.5\ta\nP-0\t-1 -2\n",
        "0 ||| a b c ||| F0= -4 ||| -1\n0 ||| a ||| F0= -3 ||| -1.5\n",
    ],
)
def test_the_rate_before_is_that_of_the_decoders_own_choice(content, loaded, write):
    result = loaded.rescore(write("out", content), lm_weight=0, references={0: "a b c"})
    assert (result.best[0].text, result.wer["before"]) == ("a", 0)


def test_positive_numbers_that_rise_may_be_costs(write):
    path = write("nematus", "0 ||| a ||| 1.5\n0 ||| b ||| 2.5\n")
    with pytest.raises(LmbucketError, match=r"line 1: .*--first-pass cost.*--first-pass score"):
        read_nbest(path)
    assert scores(read_nbest(path, ListOptions(first_pass="cost"))) == [-1.5, -2.5]
    assert scores(read_nbest(path, AS_WRITTEN)) == [1.5, 2.5]
    assert scores(read_nbest({0: [("a", 2.5), ("b", -1)]})) == [2.5, -1]
    assert scores(read_nbest({0: [("a", -2.5), ("b", -1)]})) == [-2.5, -1]
    with pytest.raises(LmbucketError, match="infinitely good"):
        read_nbest({0: [("a", math.inf)]})


def test_a_weight_is_asked_for_wherever_it_matters(loaded, cli, folder, write):
    outcome = cli("rescore", folder, write("n", "0 ||| a ||| -0.19\n0 ||| b ||| -0.2\n"))
    assert (outcome.code, outcome.out) == (2, "")
    assert "--lm-weight" in outcome.err and "--tune-on" in outcome.err
    with pytest.raises(LmbucketError, match="--weight lm2=W"):
        loaded.rescore({0: [("a", -1), ("b", -2)]}, lm_weight=0.01, also=[loaded])
    assert loaded.rescore({0: [("a", -1), ("b", -1)]}).lm_weight == 1


def test_hyporadise_without_scores_keeps_its_order(loaded, write):
    records = [{"input": ["a b", "a c", "a"], "output": "a c"}]
    path = write("lists.json", json.dumps(records))
    assert scores(read_nbest(path)) == [0, -1, -2]
    assert loaded.rescore(path, tune_on=path).wer["before"] == 0.5
    with pytest.raises(LmbucketError, match=r"record 1: .score. is missing"):
        read_nbest(write("mixed.json", json.dumps([*records, {"input": ["a"], "score": [-1]}])))


@pytest.fixture(scope="module")
def planted(model):
    """Lists whose references are what a weight of 0.5 chooses."""
    generator = np.random.default_rng(0)
    lists = {
        key: [
            (" ".join(generator.choice([*"abcdef"], 3)), -generator.uniform(0, 2)) for _ in range(4)
        ]
        for key in range(30)
    }
    return lists, {
        key: max(pairs, key=lambda pair: pair[1] + 0.5 * logprob(model, pair[0]))[0]
        for key, pairs in lists.items()
    }


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("score", [-99999, -1e10, -3.4e38, -1e308, -math.inf])
@pytest.mark.parametrize("count", [1, 30])
def test_a_hypothesis_that_is_ruled_out_loses_and_moves_nothing(score, count, planted, loaded):
    lists, right = planted
    clean = loaded.rescore(lists, tune_on=right)
    spoiled = lists | {key: [("a", score), *lists[key]] for key in range(count)}
    result = loaded.rescore(spoiled, tune_on=right)
    assert 0.2 < result.lm_weight == pytest.approx(clean.lm_weight, 1e-4) and result.lm_weight < 1
    assert [best.text for best in result.best] == [best.text for best in clean.best]
    assert result.lists[0][-1].text == "a"


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("score", [1e308, -1e308, -math.inf])
def test_the_model_decides_between_equal_scores_of_any_size(score, loaded, model):
    worse, better = sorted(["a b", "c d"], key=lambda text: logprob(model, text))
    lists = {0: [(worse, score), (better, score)], 1: [("a", 1e308), ("b", -1e308)]}
    for settings in ({"lm_weight": 1}, {"tune_on": {0: better, 1: "a"}}):
        assert [best.text for best in loaded.rescore(lists, **settings).best] == [better, "a"]


@pytest.mark.parametrize(
    "files",
    [
        {"text": "u-1 a\nu-2 b", "ac_cost": "u-1 inf\nu-2 9", "lm_cost": "u-1 1\nu-2 2"},
        {"out": "u ||| a ||| LM0= -inf ||| -inf\nu ||| b ||| LM0= -1 ||| -1"},
        {"out": json.dumps([{"id": "u", "input": ["a", "b"], "score": [-math.inf, -1]}])},
    ],
)
def test_files_may_hold_infinities(files, cli, folder, write, tmp_path):
    (tmp_path / "lists").mkdir()
    for name, content in files.items():
        write(f"lists/{name}", content)
    out = cli("rescore", folder, tmp_path / "lists", "--tune-on", write("r", "u a"), "--all").out
    ranked = read_nbest(write("again", out), AS_WRITTEN)["u"]
    assert [entry.text for entry in ranked] == ["b", "a"] and ranked[1].score == -math.inf


@pytest.mark.parametrize("kind", ["lstm", "gpt"])
def test_without_the_end_token_an_empty_hypothesis_is_not_free(kind):
    model = LoadedModel(random_model(kind))
    (ranked,) = model.rescore({0: [(" ", 0), (" a b c ", 0), ("a", 0)]}, eos=False).lists
    assert [entry.text for entry in ranked] == ["a", "a b c", ""]
    surprisals = [loss for _, loss in model.score("a b c", per_token=True).per_token]
    assert ranked[1].logprob == pytest.approx(-sum(surprisals[:-1]), 1e-5)


def test_the_command_leaves_out_the_end_token(cli, folder, loaded, write):
    out = cli("rescore", folder, write("n", "0 ||| a b ||| -1"), "--no-eos", "--json").out
    surprisals = [loss for _, loss in loaded.score("a b", per_token=True).per_token]
    assert json.loads(out)["logprob"] == pytest.approx(-sum(surprisals[:-1]), 1e-5)
