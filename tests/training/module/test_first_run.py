"""A graph is trusted only once it has agreed with plain Gluon, and Python keeps its meaning."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError, load_model
from lmbucket.backend import mx
from lmbucket.models.graphs import cached_graph
from lmbucket.models.graphs.swaps.recurrent import Recurrent
from lmbucket.models.weights import get_weights
from lmbucket.training.module.agreement import Check
from tests.training.module import blocks
from tests.training.module.blocks import Hybrid, nn, plain, rnn
from tests.training.module.test_kept_fit import WORDS, Stop, text
from tests.training.module.test_kernels import batches, fitted

pytestmark = pytest.mark.usefixtures("no_report")
ON_MXNET = {"hybridize": False, "kernels": False}


def skipping(self, F, flow):
    return self.decoder(self.rnn(flow) + self.mix(flow))


def skipping_on_stock(self, F, flow):
    """Its operators between the kernels make a segment."""
    return self.decoder(self.rnn(flow) + self.mix(F.softsign(flow)))


def with_skip(body=skipping, words=10, **more):
    layers = {"rnn": rnn.LSTM(8), "mix": nn.Dense(8, "softrelu", flatten=False)}
    return Hybrid(body, words, **layers, **more)


def assert_as_on_arrays(make, **options):
    """Returns what the module says of the block."""
    module, history = fitted(make(), batches(), **{"kernels": None} | options)
    on_arrays, expected = fitted(make(), batches(), False, hybridize=False)
    assert history[-1] == pytest.approx(expected[-1], rel=1e-4)
    for name, weights in get_weights(on_arrays.block).items():
        np.testing.assert_allclose(get_weights(module.block)[name], weights, atol=1e-4)
    return "\n".join(map(str, module.swaps))


def test_a_lost_gradient_is_caught_and_its_layer_named(monkeypatch, caplog):
    monkeypatch.setattr(cached_graph, "INLINED", [])  # MXNet's own fault comes back
    assert "gives rnn." in assert_as_on_arrays(lambda: with_skip(skipping_on_stock))
    assert caplog.text.count("runs on arrays") == 1
    with pytest.raises(LmbucketError, match=r"gives rnn\..* another gradient"):
        fitted(with_skip(skipping_on_stock), batches(), True)


def test_a_kernel_that_gives_wrong_values_is_caught_and_named(monkeypatch):
    forward = Recurrent.forward

    def wrong(self, flow):
        forward(self, flow)
        flow.values[self._number, 0] *= 1.05

    monkeypatch.setattr(Recurrent, "forward", wrong)
    assert "other results than plain Gluon, from rnn on" in assert_as_on_arrays(with_skip)


def test_a_fault_behind_a_weight_of_zero_is_caught_later(monkeypatch):
    monkeypatch.setattr(cached_graph, "INLINED", [])
    decoder = nn.Dense(10, flatten=False, weight_initializer="zeros")
    module = BucketingModule(with_skip(skipping_on_stock, decoder=decoder))
    module.fit(batches(), num_batch=1)
    assert not any("gives rnn." in swap.reason for swap in module.swaps)
    module.fit(batches(), num_epoch=6)
    assert any("gives rnn." in swap.reason for swap in module.swaps)


def paused(self, F, flow):
    with mx.autograd.pause():
        frozen = self.mix(flow)
    return self.decoder(self.rnn(flow) + frozen)


def asks_the_mode(self, F, flow):
    return self.decoder(self.rnn(flow) * (2 if mx.autograd.is_training() else 1) + self.mix(flow))


def annealed(self, F, flow):
    self.gain = getattr(self, "gain", 1.0) * 0.9
    return self.decoder(self.rnn(flow) * self.gain + self.mix(flow))


def remembers(self, F, flow):
    self.before, flow = flow.mean(), F.broadcast_add(flow, getattr(self, "before", flow).mean())
    if F is mx.nd:
        self.before = self.before.detach()
    return skipping(self, F, flow)


def counts_in_an_array(self, F, flow):
    if F is mx.nd and mx.autograd.is_training():
        self.seen[:] += 1
    return skipping(self, F, flow)


def counting():
    block = with_skip(counts_in_an_array)
    block.seen = mx.nd.zeros(1)
    return block


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: with_skip(paused), "calls mix in an autograd mode of its own"),
        (lambda: with_skip(asks_the_mode), "decoder.weight: kernels"),
        (lambda: with_skip(annealed), "decoder.weight: kernels"),
        (lambda: with_skip(remembers), "keeps a state of its own, in before"),
        (counting, "writes to seen of the block"),
    ],
)
def test_a_hybrid_block_that_was_never_hybridized_keeps_its_meaning(make, said):
    assert said in assert_as_on_arrays(make)


def test_a_trial_leaves_an_array_that_the_block_writes_to_as_it_was():
    module = BucketingModule(counting())
    module.fit(batches())
    assert module.block.seen.asscalar() == module.steps


def test_an_attribute_that_a_callback_sets_is_heeded():
    def trained(**options):
        block = with_skip(lambda self, F, flow: skipping(self, F, flow * self.gain))
        block.gain = 1.0

        def halve(_):
            block.gain /= 2

        return BucketingModule(block, **options).fit(batches(), batch_end_callback=halve)

    assert trained()[0] == pytest.approx(trained(kernels=False, hybridize=False)[0], rel=1e-5)


def test_a_layer_that_the_user_hybridized_does_not_lose_its_gradient_on_arrays():
    class Outer(mx.gluon.Block):
        def __init__(self, hybridized):
            super().__init__()
            self.inner = with_skip(
                lambda self, F, x: self.decoder(self.prelu(self.mix(self.rnn(x)))), prelu=nn.PReLU()
            )
            self.hybridize(hybridized)

        def forward(self, ids):
            return self.inner(ids.reshape(ids.shape))

    found, expected = (fitted(Outer(flag), batches(), None)[0].block for flag in (True, False))
    np.testing.assert_equal(get_weights(found), get_weights(expected))
    assert found.inner._active


def test_a_block_that_runs_on_symbols_alone_still_trains_on_the_kernels():
    def body(self, F, flow):
        return self.decoder(self.rnn(flow, self.rnn.begin_state(0, func=mx.sym.zeros))[0])

    module, history = fitted(Hybrid(body, rnn=rnn.LSTM(8)), batches(), True)
    assert history[-1] == pytest.approx(
        fitted(Hybrid(plain, rnn=rnn.LSTM(8)), batches(), True)[1][-1]
    )
    assert all(swap.swapped for swap in module.swaps)


def test_layer_norm_without_an_epsilon_is_not_given_rows_of_zeros(monkeypatch):
    monkeypatch.setattr(Check, "__call__", lambda *_: None)

    def make():
        norm = nn.LayerNorm(epsilon=0)
        return Hybrid(lambda s, F, x: s.decoder(s.norm(s.rnn(x))), rnn=rnn.LSTM(8), norm=norm)

    assert "padding included, because LayerNorm" in assert_as_on_arrays(make)


@pytest.mark.parametrize("options", [{}, {"kernels": False}, {"hybridize": False}, ON_MXNET])
def test_a_bias_learns_beside_a_frozen_weight(options):
    def gradients(frozen):
        block = with_skip()
        for layer in (block.mix, block.decoder) if frozen else ():
            layer.weight.grad_req = "null"
        module = BucketingModule(block, **options)
        module.fit(batches(), num_batch=1)
        assert options or all(swap.swapped for swap in module.swaps)
        return np.hstack([layer.bias.grad().asnumpy() for layer in (block.mix, block.decoder)])

    np.testing.assert_allclose(gradients(frozen=True), gradients(frozen=False), atol=1e-6)


def noisy(self, F, flow):
    noise = F.random.normal_like(flow) * 0.1 * np.random.rand() if mx.autograd.is_training() else 0
    return skipping(self, F, self.norm(self.drop(flow + noise)))


@pytest.mark.parametrize("body", [noisy, lambda s, F, x: skipping(s, F, s.norm(s.drop(x)))])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_check_changes_no_weight_statistic_or_random_stream(body, accumulate, monkeypatch):
    def trained(checks):
        np.random.seed(0)
        module = BucketingModule(with_skip(body, drop=nn.Dropout(0.3), norm=nn.BatchNorm(2)))
        monkeypatch.setattr(Check, "__call__", checks)
        if checks is check:  # before every batch, also in the middle of a step
            monkeypatch.setattr("lmbucket.training.module.checked.coverage", more_each_time)
        module.fit(batches(), batches(), num_epoch=2, accumulate=accumulate)
        assert {swap.operator for swap in module.swaps if not swap.swapped} <= {"FullyConnected"}
        return get_weights(module.block), np.random.rand()

    check, calls = Check.__call__, []

    def more_each_time(part):
        calls.append(part)
        return len(calls), 1

    np.testing.assert_equal(trained(lambda *_: None), trained(check))
    assert len(calls) == 12


def test_a_run_that_left_the_kernels_stays_off_them_when_it_resumes(tmp_path, monkeypatch):
    def fit(out, stop=None):
        module = BucketingModule(with_skip(words=WORDS))

        def callback(_):
            if module.steps == stop:
                raise Stop

        kept = {"out": out, "checkpoint_every": 1} if out else {}
        module.fit(text(), batch_end_callback=callback, **kept)
        return get_weights(module.block)

    with monkeypatch.context() as faulty:
        faulty.setattr(cached_graph, "INLINED", [])
        expected = fit(None)
        with pytest.raises(Stop):
            fit(tmp_path, stop=3)
    np.testing.assert_equal(fit(tmp_path), expected)


def test_a_graph_that_differs_from_its_block_is_not_stored(tmp_path):
    class Shifted(blocks.Untraceable):
        def forward(self, ids):
            flow = self.embedding(ids)
            return self.decoder(flow + flow[0])  # of a symbol, that is the whole of it

    for name, block in {"other": Shifted(WORDS), "no graph": blocks.Untraceable(WORDS)}.items():
        BucketingModule(block).fit(text(), out=tmp_path / name)
        assert list((tmp_path / name / "checkpoints").iterdir())
        with pytest.raises(LmbucketError, match="it has no graph"):
            load_model(tmp_path / name)


PATHS = [{}, {"kernels": False}, {"hybridize": False}, ON_MXNET]


class Positioned(mx.gluon.HybridBlock):
    def __init__(self, words, positions):
        super().__init__()
        self.words, self.decoder = nn.Embedding(words, 4), nn.Dense(10, flatten=False)
        self.positions = self.params.get("positions", shape=(positions, 4))

    def hybrid_forward(self, F, ids, positions):
        steps = F.contrib.arange_like(ids.astype("float32"), axis=0)
        places = F.Embedding(steps, positions, *self.positions.shape).expand_dims(1)
        return self.decoder(F.broadcast_add(self.words(ids), places))


@pytest.mark.parametrize("options", PATHS)
def test_an_id_outside_any_table_is_refused_unless_it_is_padding(options):
    def fit(block, sentences=((1, 9, 2, 3, 4), (1, 2)), **more):
        data = BucketSentenceIter.from_sentences(sentences, 2, **{"buckets": [8]} | more)
        return BucketingModule(block, **options).fit(data)

    with pytest.raises(LmbucketError, match=r"id 9 .* 5 embeddings in words\.weight"):
        fit(Positioned(5, 512))
    with pytest.raises(LmbucketError, match=r"id 4 .* 4 embeddings in positions"):
        fit(Positioned(10, 4))
    assert fit(Positioned(10, 5), invalid_label=-1)[0]["tokens"] == 5  # no row reaches position 5

    class Pair(mx.gluon.HybridBlock):
        def __init__(self, targets):
            super().__init__()
            self.source, self.target = nn.Embedding(10, 10), nn.Embedding(targets, 10)

        def hybrid_forward(self, F, source, target):
            return F.broadcast_add(self.target(target), self.source(source - 1).mean(0, True))

    pairs = {"buckets": [(8, 8)], "targets": [(1, 2, 7), (1, 2)]}
    with pytest.raises(LmbucketError, match=r"id 7 .* 7 embeddings in target\.weight"):
        fit(Pair(7), **pairs)
    assert fit(Pair(8), **pairs)[0]["tokens"] == 3


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("rows", [4, 13])  # as many as steps hides the axes
@pytest.mark.parametrize(("layer", "data"), [("NTC", "TN"), ("TNC", "NT")])
def test_a_recurrent_layer_that_would_read_across_rows_is_refused(layer, data, rows, options):
    block = Hybrid(plain, rnn=rnn.LSTM(8, input_size=8, layout=layer))
    sentences = BucketSentenceIter.from_sentences([[1, 2, 3]] * 20, rows, [13], layout=data)
    with pytest.raises(LmbucketError, match=f"rnn has layout '{layer}'.* layout '{data}'"):
        BucketingModule(block, **options).fit(sentences)


def test_stacked_layers_whose_gradient_mxnet_gets_wrong_are_refused(monkeypatch):
    monkeypatch.setenv("MXNET_USE_MKLDNN_RNN", "0")
    with pytest.raises(LmbucketError, match="wrong gradients to the lower layers of rnn"):
        fitted(Hybrid(plain, rnn=rnn.LSTM(8, 2)), batches(), False)


def test_an_operator_that_is_called_for_prediction_drops_nothing():
    def body(self, F, flow):
        with mx.autograd.predict_mode():
            flow = F.Dropout(flow, 0.5)
        return self.decoder(flow)

    assert "Dropout in an autograd mode of its own" in assert_as_on_arrays(lambda: Hybrid(body))
