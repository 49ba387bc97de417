"""`BucketingModule(precision=...)` is heeded or refused."""

import json

import numpy as np
import pytest

from lmbucket import BucketingModule, LmbucketError, load_model
from lmbucket.backend import mx
from lmbucket.models.graphs.swaps.output_layer import OutputLayer
from lmbucket.models.weights import get_weights
from tests.training.module import blocks
from tests.training.module.blocks import Hybrid, nn, plain, rnn
from tests.training.module.test_kept_fit import dropping, text
from tests.training.module.test_kernels import CASES, batches, fitted

pytestmark = pytest.mark.usefixtures("no_report")


def flat_weights(module):
    return np.concatenate([array.ravel() for array in get_weights(module.block).values()])


@pytest.mark.parametrize("name", ["lstm", "gru, tied", "both ways", "logits twice", "unrolled"])
def test_int16_learns_nearly_what_stock_operators_learn(name):
    make, options, _ = CASES[name]
    stock, expected = fitted(make(), batches(**options), kernels=False)
    exact, _ = fitted(make(), batches(**options), kernels=None)
    rounded, history = fitted(make(), batches(**options), kernels=None, precision="int16")
    assert history[-1] == pytest.approx(expected[-1], rel=1e-3)
    assert rounded.swaps == exact.swaps
    gaps = [np.abs(flat_weights(module) - flat_weights(stock)).max() for module in (exact, rounded)]
    assert 2 * gaps[0] < gaps[1] < 2e-4


@pytest.mark.parametrize(("precision", "most"), [("int16", 1e-4), ("int8", 1e-2)])
def test_scores_are_rounded_and_the_block_stays_on_the_kernels(precision, most):
    exact, _ = fitted(Hybrid(plain, rnn=rnn.LSTM(8, 2)), batches(), kernels=True)
    rounded = BucketingModule(exact.block, precision=precision)
    gap = abs(rounded.score(batches())["nll"] / exact.score(batches())["nll"] - 1)
    assert most / 1e4 < gap < most and all(swap.swapped for swap in rounded.swaps)


def test_the_check_is_as_strict_as_in_float32(monkeypatch):
    """It passes int8's rounding of large weights, and finds a fault that is smaller."""
    block = Hybrid(plain, rnn=rnn.LSTM(8))
    mx.random.seed(0)
    block.initialize(mx.init.Normal(2))
    module = BucketingModule(block, precision="int8", kernels=True)
    assert module.score(batches())["tokens"] > 0
    losses = OutputLayer.losses
    monkeypatch.setattr(OutputLayer, "losses", lambda *given: 1.001 * losses(*given))
    with pytest.raises(LmbucketError, match="other results than plain Gluon"):
        BucketingModule(block, precision="int8").score(batches())


def test_an_int16_fit_resumes_exactly_and_its_model_scores_in_any_precision(tmp_path):
    def fit(name, epochs):
        module = BucketingModule(dropping(), precision="int16")
        module.fit(text(), num_epoch=epochs, num_batch=3, out=tmp_path / name)
        return flat_weights(module)

    fit("paused", 1)
    np.testing.assert_array_equal(fit("paused", 2), fit("unbroken", 2))
    assert (
        json.loads((tmp_path / "paused" / "run.json").read_text())["settings"]["precision"]
        == "int16"
    )
    exact, by_int16, by_int8 = (
        load_model(tmp_path / "paused", precision=precision).score("the sun is warm").logprob
        for precision in ("float32", "int16", "int8")
    )
    assert exact != by_int8 == pytest.approx(exact, abs=0.02)
    assert by_int16 == pytest.approx(exact, abs=1e-3)


def test_it_is_refused_without_the_kernels():
    with pytest.raises(LmbucketError, match="precision int16 needs the kernels"):
        BucketingModule(Hybrid(plain, rnn=rnn.LSTM(8)), precision="int16", kernels=False)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Hybrid(lambda self, F, flow: F.concat(flow, flow, dim=2)), "it has no Dense"),
        (lambda: Hybrid(blocks.squeezed_in), "too small to gain"),
    ],
)
def test_it_is_refused_for_a_block_with_no_product_on_the_kernels(make, cause):
    with pytest.raises(LmbucketError, match=f"int16 is for products on the kernels.*{cause}"):
        fitted(make(), batches(), kernels=None, precision="int16")


def test_a_stored_block_with_no_product_on_the_kernels_is_refused(tmp_path):
    block = Hybrid(lambda self, F, flow: F.tanh(self.decoder(flow)), text().vocab_size)
    BucketingModule(block).fit(text(), num_batch=1, out=tmp_path, initializer=mx.init.Xavier())
    with pytest.raises(LmbucketError, match="int16 is for products on the kernels"):
        load_model(tmp_path, precision="int16").score("the sun")


def test_a_fit_that_has_begun_is_not_refused_at_its_validation():
    def samples_always(self, F, flow):
        return self.decoder(F.Dropout(self.rnn(flow), 0.2, mode="always"))

    block = Hybrid(samples_always, rnn=rnn.LSTM(8))
    module, history = fitted(block, batches(), kernels=None, precision="int16")
    assert len(history) == 2 and {swap.swapped for swap in module.swaps} == {True, False}


def test_rounding_does_not_make_a_stored_block_seem_to_look_ahead(tmp_path):
    """Its features move with later ids by float32's noise, which tips some of their roundings."""

    def noisy(self, F, flow):
        later = 2 * F.mean(F.abs(flow), axis=0, keepdims=True)
        return self.decoder(F.broadcast_sub(F.broadcast_add(flow, later), later))

    block = Hybrid(noisy, text().vocab_size, embedding=nn.Embedding(text().vocab_size, 2048))
    BucketingModule(block).fit(text(), num_batch=1, out=tmp_path, initializer=mx.init.Normal(0.15))
    exact = load_model(tmp_path).score("the sun").logprob
    rounded = load_model(tmp_path, precision="int16").score("the sun").logprob
    assert rounded == pytest.approx(exact, abs=0.01)


def test_fit_refuses_int8():
    with pytest.raises(LmbucketError, match="int8 is for scoring"):
        fitted(Hybrid(plain, rnn=rnn.LSTM(8)), batches(), kernels=None, precision="int8")
