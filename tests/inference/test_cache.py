import json

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, Store, load_model
from lmbucket.backend import gluonnlp, mx
from tests.inference.models import random_model, time_major
from tests.training.support import ROOT

EOS = 2
SENTENCES = [np.random.default_rng(n % 3).integers(3, 10, n % 7 + 1).tolist() for n in range(90)]
TEXT = np.array([EOS, *(word for ids in SENTENCES for word in (*ids, EOS))])


def brute_force(model, size, share, theta):
    features = model.block.features(time_major([TEXT[:-1]]), model.block.begin_state(1))[0][:, 0]
    plain, features = model.block.decoder(features).softmax().asnumpy(), features.asnumpy()
    chances = plain[np.arange(len(plain)), TEXT[1:]].astype(float)
    for now in range(1, len(chances)):
        seen = slice(max(0, now - size), now)
        weights = np.exp(theta * features[seen].astype(float) @ features[now])
        cached = weights[TEXT[1:][seen] == TEXT[now + 1]].sum() / weights.sum()
        chances[now] += share * (cached - chances[now])
    return -np.log(chances)


def measure(model, **options):
    return LoadedModel(model).evaluate(Store.from_sentences(SENTENCES, model.tokenizer), **options)


@pytest.mark.parametrize("size", [1, 37, 10**12])
@pytest.mark.parametrize("kind", ["lstm", "projected", "big_rnn", "gpt"])
def test_it_matches_brute_force_and_counts_the_same_tokens(kind, size, monkeypatch):
    monkeypatch.setattr("lmbucket.batching.language.held_out.STREAM_WINDOW", 300)
    model = random_model(kind, **{"max_length": 500} if kind == "gpt" else {})
    report = measure(model, cache=size, cache_theta=None if kind == "lstm" else 0.662)
    assert report["nll"] == pytest.approx(brute_force(model, size, 0.1279, 0.662).sum(), 1e-5)
    assert (report["tokens"], report["context"]) == (measure(model)["tokens"], "stream")
    assert (report["cache"], report["cache_lambda"], report["cache_theta"]) == (size, 0.1279, 0.662)


def test_brute_force_is_gluonnlps_once_its_cache_is_full(tmp_path):
    """CacheCell leaves the cache out until then; here it serves from the second token."""
    model = random_model("awd")
    LoadedModel(model).export(tmp_path / "lm.params")
    arguments = json.loads((tmp_path / "lm.params.export.json").read_text())["details"]["arguments"]
    theirs = gluonnlp().model.AWDRNN(**arguments)
    theirs.load_parameters(str(tmp_path / "lm.params"))
    cell = gluonnlp().model.train.CacheCell(theirs, 10, 20, 2.0, 0.3)
    ids = mx.nd.array(TEXT[:81, None])
    chances = cell(ids[:-1], ids[1:], None, None, theirs.begin_state(1, mx.nd.zeros))[0].asnumpy()
    assert -np.log(chances[21:]) == pytest.approx(brute_force(model, 20, 0.3, 2.0)[21:80], 1e-4)


def test_tuning_beats_a_grid_and_keeps_what_was_given(folder, model, write, cli):
    path = write("text", "\n".join(map(model.tokenizer.decode, SENTENCES)))
    tuned = json.loads(cli("eval", folder, path, "--cache", 50, "--tune-cache", path, "--json").out)
    grid = [brute_force(model, 50, a, b).sum() for a in (0.1, 0.5, 0.9) for b in (0, 0.662, 8)]
    assert tuned["nll"] <= min(grid) + 0.01
    found = {name: tuned[name] for name in ("cache", "cache_lambda", "cache_theta")}
    assert measure(model, **found)["nll"] == tuned["nll"]
    for name in ("cache_lambda", "cache_theta"):
        assert measure(model, cache=50, tune_cache=path, **{name: 0.05})[name] == 0.05


@pytest.mark.parametrize("kind", ["gpt", "projected", "relu", "big_rnn"])
def test_the_default_theta_is_refused_for_features_unlike_an_lstms(kind):
    model = random_model(kind, spread=1.2)
    for given in ({}, {"cache_lambda": 0.2}):
        with pytest.raises(LmbucketError, match=r"--tune-cache .* --cache-theta"):
            measure(model, cache=50, **given)


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn", "awd"])
def test_it_is_kept_for_outputs_that_tanh_bounds(kind):
    assert measure(random_model(kind, spread=9), cache=50)["cache_theta"] == 0.662


def test_tuning_reaches_the_theta_of_features_as_long_as_gpt2s():
    model = random_model("gpt", max_length=500, tie=False)
    model.block.last_norm.gamma.data()[:] *= 200
    model.block.decoder.weight.data()[:] /= 200
    store = Store.from_sentences(SENTENCES, model.tokenizer)
    tuned = measure(model, cache=50, tune_cache=store)
    assert 0 < tuned["cache_theta"] < 0.001
    assert tuned["nll"] < measure(model, cache=50, tune_cache=store, cache_theta=0.001)["nll"]
    assert tuned["nll"] < measure(model, context="stream")["nll"]


def test_a_stored_block_of_your_own_takes_one(write):
    model = load_model(ROOT / "tests" / "fixtures" / "own-v1")
    path = write(
        "text", "".join(f"{word}\n" for word in model.tokenizer.vocabulary.tokens[3:6] * 40)
    )
    plain, off, on = (
        model.evaluate(path, **own) for own in ({}, {"cache": 9, "cache_lambda": 0}, {"cache": 9})
    )
    assert off["nll"] == pytest.approx(plain["nll"], 1e-5) and on["nll"] < 0.99 * plain["nll"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bert", {"cache": 5}, "left to right"),
        ("lstm", {"cache": 0}, "at least 1"),
        ("lstm", {"cache_theta": 1}, "no cache"),
        ("lstm", {"cache": 5, "cache_lambda": 1}, "below 1"),
        ("lstm", {"cache": 5, "cache_theta": np.nan}, "0 or more"),
        ("lstm", {"cache": 5, "context": "sentence"}, "one stream"),
        ("lstm", {"cache": 5, "cache_theta": 1, "cache_lambda": 0, "tune_cache": "x"}, "none is"),
    ],
)
def test_mistakes_are_named(kind, options, message):
    with pytest.raises(LmbucketError, match=message):
        measure(random_model(kind), **options)
