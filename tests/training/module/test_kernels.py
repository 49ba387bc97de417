"""With dropout off, the kernels give what stock operators give, for any block."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError, WindowIter
from lmbucket.backend import mx
from lmbucket.models.graphs import program
from lmbucket.models.weights import get_weights
from lmbucket.training.module.agreement import Check
from tests.training.module import blocks
from tests.training.module.blocks import Hybrid, lstm_states, nn, plain, rnn

SENTENCES = [np.random.default_rng(n).integers(1, 10, n) for n in (2, 3, 3, 5, 8, 9, 12, 4, 7)]
SKIPS, READS = "RNN of rnn.l0_i2h_weight: kernels\n", "kernels, padding included, because "
# The block, the iterator's options, and what the module must say of it.
CASES = {
    "lstm": (lambda: Hybrid(plain, rnn=rnn.LSTM(8, 2)), {}, SKIPS),
    "gru, tied": (lambda: Hybrid(plain, tied=True, rnn=rnn.GRU(8)), {}, SKIPS),
    "relu": (lambda: Hybrid(plain, rnn=rnn.RNN(5, 2)), {"invalid_label": -1}, SKIPS),
    "tanh": (lambda: Hybrid(plain, rnn=rnn.RNN(5, activation="tanh")), {"dtype": "float32"}, SKIPS),
    "batch-major": (lambda: Hybrid(plain, rnn=rnn.LSTM(7, layout="NTC")), {"layout": "NT"}, SKIPS),
    "residual": (lambda: Hybrid(blocks.residual, rnn=rnn.LSTM(8), norm=nn.LayerNorm()), {}, SKIPS),
    "batch norm": (
        lambda: Hybrid(blocks.residual, rnn=rnn.LSTM(8), norm=nn.BatchNorm(2)),
        {},
        READS + "BatchNorm",
    ),
    "both ways": (lambda: Hybrid(plain, rnn=rnn.LSTM(3, 2, bidirectional=True)), {}, "both ways"),
    "gru both ways": (lambda: Hybrid(plain, rnn=rnn.GRU(3, bidirectional=True)), {}, "both ways"),
    "pooled": (lambda: Hybrid(blocks.pooled, rnn=rnn.GRU(8)), {}, READS + "mean"),
    "logits twice": (lambda: Hybrid(blocks.logits_twice, rnn=rnn.LSTM(8)), {}, "stock, because"),
    "logarithm": (lambda: Hybrid(blocks.logarithm, rnn=rnn.LSTM(8)), {}, READS + "log"),
    "encoder": (
        lambda: Hybrid(blocks.encoder_decoder, rnn=rnn.LSTM(8, 2), second=rnn.LSTM(8, 2)),
        {},
        "last states are used",
    ),
    "flattened": (lambda: Hybrid(blocks.flattened, rnn=rnn.LSTM(8)), {}, SKIPS),
    "reused": (lambda: Hybrid(blocks.reused, rnn=rnn.GRU(8)), {}, SKIPS),
    "stopped": (lambda: Hybrid(blocks.stopped, rnn=rnn.GRU(8), second=rnn.GRU(8)), {}, SKIPS),
    "raw": (blocks.Raw, {}, "FullyConnected of table: kernels"),
    "unrolled": (blocks.Unrolled, {"init_states": [("h", (4, 8))]}, "decoder.weight: kernels"),
    "not hybrid": (blocks.WordModel, {"init_states": lstm_states(2)}, SKIPS),
    "untraceable": (blocks.Untraceable, {}, "Python: stock, because it fails on symbols"),
}


def batches(**options):
    return BucketSentenceIter.from_sentences(SENTENCES, 4, [5, 13], **options)


def fitted(block, data, kernels, ctx=None, optimizer="sgd", settings=None, **options):
    module = BucketingModule(block, ctx, kernels=kernels, **options)
    settings = {"learning_rate": 0.1} | (settings or {})
    start = mx.init.Normal(0.4)
    history = module.fit(
        data, data, num_epoch=2, optimizer=optimizer, optimizer_params=settings, initializer=start
    )
    return module, history


def assert_same(make, data, **options):
    (ours, history), (stock, expected) = (
        fitted(make(), data(), k, **options) for k in (None, False)
    )
    assert history[-1] == pytest.approx(expected[-1], rel=1e-4)
    assert history[-1] != pytest.approx(history[0], rel=1e-4)
    for name, weights in get_weights(stock.block).items():
        np.testing.assert_allclose(get_weights(ours.block)[name], weights, atol=1e-4, err_msg=name)
    for found, wanted in zip(ours.predict(data()), stock.predict(data()), strict=True):
        np.testing.assert_allclose(found.asnumpy(), wanted.asnumpy(), atol=2e-3)
    assert not any(swap.swapped for swap in stock.swaps)
    return "".join(f"{swap}\n" for swap in ours.swaps)


@pytest.mark.parametrize("name", CASES)
def test_any_block_trains_as_on_stock_operators(name):
    make, options, said = CASES[name]
    assert said in assert_same(make, lambda: batches(**options))


@pytest.mark.parametrize(
    "body",
    [
        lambda self, F, flow: self.decoder(self.rnn(flow) + self.mix(flow)),
        lambda self, F, flow: self.decoder(flow + self.mix(self.rnn(flow))),
        lambda self, F, flow: self.decoder(self.rnn(flow) + 0.5 * F.tanh(flow)),
        lambda self, F, flow: self.decoder(flow + F.stop_gradient(F.sign(flow) - flow)),
        lambda self, F, flow: self.decoder(self.prelu(self.rnn(flow))),
    ],
)
@pytest.mark.parametrize("kernels", [None, False])
def test_skip_connections_and_prelu_get_the_gradients_that_they_get_on_arrays(body, kernels):
    def trained(**options):
        block = Hybrid(
            body,
            rnn=rnn.LSTM(8, input_size=8),
            mix=nn.Dense(8, "relu", flatten=False, in_units=8),
            prelu=nn.PReLU(),
            decoder=nn.Dense(10, flatten=False, in_units=8),
        )
        return get_weights(fitted(block, batches(), **options)[0].block)

    weights = trained(kernels=kernels)
    for name, expected in trained(kernels=False, hybridize=False).items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "mix",
    [
        lambda F, h, e: h - 3 * e,
        lambda F, h, e: (h + 2) * (e - 1),
        lambda F, h, e: F.tanh(h / 0.3) * h,
        lambda F, h, e: (h * h).swapaxes(0, 1).swapaxes(1, 0) - F.tanh(e),
    ],
)
def test_the_operators_that_numpy_does_give_mxnets_results(mix, monkeypatch):
    def body(self, F, flow):
        return self.decoder(mix(F, self.rnn(flow), flow))

    # So that neither MXNet's operators nor the plain path can stand in.
    monkeypatch.setattr(program, "Segment", None)
    monkeypatch.setattr(Check, "__call__", lambda *_: None)
    assert SKIPS in assert_same(lambda: Hybrid(body, rnn=rnn.GRU(8)), batches)


def test_windows_carry_their_states_on_several_contexts():
    def data():
        return WindowIter(np.concatenate(SENTENCES), 4, 5, init_states=lstm_states(2))

    assert "last states" in assert_same(blocks.WordModel, data, ctx="cpu:1,cpu:2")


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("sgd", {"momentum": 0.8, "wd": 0.05, "rescale_grad": 0.5}),
        ("sgd", {"clip_gradient": 0.01}),
        ("adam", {"wd": 0.05, "beta1": 0.7, "beta2": 0.9, "epsilon": 0.01}),
        ("rmsprop", {"learning_rate": 0.01, "epsilon": 0.01}),
    ],
)
def test_the_optimizers_settings_and_each_parameters_own_are_heeded(optimizer, settings):
    def make():
        block = Hybrid(plain, rnn=rnn.LSTM(8))
        block.decoder.bias.lr_mult, block.decoder.weight.wd_mult = 3, 0
        block.rnn.l0_i2h_weight.grad_req = "null"
        return block

    assert_same(make, batches, optimizer=optimizer, settings=settings)


@pytest.mark.parametrize("squeezed", [False, True])
def test_a_loss_of_ones_own(squeezed):
    def body(self, F, flow):
        outputs = self.decoder(self.rnn(flow))
        return outputs.squeeze(axis=2) if squeezed else outputs

    def make():
        return Hybrid(body, rnn=rnn.GRU(8), decoder=nn.Dense(1, flatten=False))

    halves = [ids / 2 for ids in SENTENCES]
    said = assert_same(make, lambda: batches(labels=halves), loss=mx.gluon.loss.L2Loss())
    assert "RNN of rnn.l0_i2h_weight: kernels" in said


def test_sparse_gradients_stay_on_stock_operators():
    def make():
        block = nn.HybridSequential()
        block.add(nn.Embedding(10, 8, sparse_grad=True), nn.Dense(10, flatten=False))
        return block

    assert "0.weight is not a dense float32 array" in assert_same(make, batches)


def test_dropout_between_layers_acts_and_has_the_right_gradient():
    block, data = Hybrid(plain, rnn=rnn.LSTM(8, 2, dropout=0.5)), batches(shuffle=False)
    block.initialize(mx.init.Normal(0.7))

    def first_loss(seed=0):
        data.reset()
        still = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 0}}
        (epoch,) = BucketingModule(block, seed=seed).fit(data, num_batch=1, **still)
        return epoch["nll"] / epoch["tokens"]

    assert first_loss(1) != first_loss() == first_loss()
    assert BucketingModule(block).score(data) == pytest.approx(
        BucketingModule(block, kernels=False).score(data), rel=1e-5
    )
    first_loss()
    weight = block.rnn.l0_i2h_weight
    start, gradient, losses = weight.data().copy(), weight.grad().copy(), []
    for sign in (1, -1):
        weight.set_data(start + sign * 0.01 * gradient / gradient.norm())
        losses.append(first_loss())
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(gradient.norm().asscalar(), rel=0.02)


class Python(mx.gluon.Block):
    def __init__(self, body):
        super().__init__()
        self.body, self.gain, self.last = body, 1.0, None
        self.embedding, self.decoder = nn.Embedding(10, 8), nn.Dense(10, flatten=False)

    def forward(self, ids):
        return self.decoder(self.body(self, self.embedding(ids)))


def annealed(self, flow):
    self.gain *= 0.9
    return flow * (self.gain if mx.autograd.is_training() else 1)


def remembering(self, flow):
    self.last = flow
    return flow


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (annealed, "decoder.weight: kernels"),
        (remembering, "keeps a state of its own, in last"),
        (
            lambda _, flow: flow + flow[0],
            "other results than plain Gluon, from the code before decoder",
        ),
    ],
)
def test_a_block_that_is_not_hybrid_keeps_its_python_meaning(body, said):
    imperative = fitted(Python(body), batches(), False, hybridize=False)[1]
    module, history = fitted(Python(body), batches(), None)
    assert history[-1] == pytest.approx(imperative[-1], rel=1e-4)
    assert said in "".join(map(str, module.swaps))


def test_hooks_still_see_arrays():
    block, seen = Hybrid(plain, rnn=rnn.LSTM(8)), []
    block.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[-1]))
    BucketingModule(block).fit(batches())
    assert seen[-3:] == [10] * 3


def test_a_block_that_cannot_be_traced_runs_on_arrays_and_says_so_once(caplog):
    with pytest.raises(LmbucketError, match=r"no attribute 'shape'.*kernels=False"):
        BucketingModule(blocks.Untraceable(), kernels=True).fit(batches())
    hybrid = Hybrid(lambda self, F, flow: self.decoder(flow / flow.shape[0]))
    assert BucketingModule(hybrid).fit(batches(), batches(), num_epoch=2)[0]["tokens"] == 44
    assert caplog.text.count("runs on arrays") == 1 and "no attribute 'shape'" in caplog.text
