"""The C path, and the stock path with and without the fused loss, against plain Gluon."""

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.candidates import CandidateSampler
from lmbucket.kernels.rows import drop_out, log_softmax
from lmbucket.models.language import recurrent_states
from lmbucket.models.recurrent.awd import DROP_RATES, AwdLM
from lmbucket.models.recurrent.big_rnn import BigRnnLM
from lmbucket.models.recurrent.standard import RecurrentLM
from lmbucket.models.weights import get_weights, named_parameters, set_weights, weights_of

WORDS = 23
RNG = np.random.default_rng(0)
INPUTS, LABELS = RNG.integers(WORDS, size=(2, 5, 7), dtype=np.int32)
LENGTHS = np.array([3, 7, 1, 7, 0], np.int32)
ROWS = INPUTS, LABELS, LENGTHS
REAL = np.arange(7) < LENGTHS[:, None]


QUIET_AWD = dict.fromkeys(DROP_RATES, 0.0)
MODELS = {
    "lstm": (RecurrentLM, {"layers": 3}),
    "square": (RecurrentLM, {"embed": 9}),
    "untied": (RecurrentLM, {"tie": False}),
    "gru": (RecurrentLM, {"cell": "gru", "layers": 2}),
    "relu": (RecurrentLM, {"cell": "rnn_relu", "layers": 2}),
    "rnn": (RecurrentLM, {"cell": "rnn", "layers": 2}),
    "awd": (AwdLM, {**QUIET_AWD, "alpha": 20.0, "beta": 30.0}),
    "big_rnn": (BigRnnLM, {"projection": 4, "layers": 2, "dropout": 0.0}),
}


def make(name="lstm", ctx=None, **options):
    kind, own = MODELS[name]
    block = kind(kind.Config(vocab_size=WORDS, **{"embed": 6, "hidden": 9, **own, **options}))
    block.initialize_weights(1, [ctx or mx.cpu()])
    weights = get_weights(block)
    noise = np.random.default_rng(0)
    set_weights(block, {n: w + noise.normal(0, 0.3, w.shape) for n, w in weights.items()}, "test")
    block.collect_params().setattr("grad_req", "add")
    return block


def take_gradients(block):
    found = {name: each.list_grad()[0].asnumpy() for name, each in named_parameters(block).items()}
    block.collect_params().zero_grad()
    return found


def assert_same(found, expected):
    for name, gradient in expected.items():
        assert gradient.any(), name
        np.testing.assert_allclose(found[name], gradient, 1e-4, 2e-5, err_msg=name)


@pytest.mark.parametrize(
    "ctx", [mx.cpu(1), pytest.param(mx.gpu(0), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_states_match_plain_gluon(ctx, use_kernels, name):
    block, real = make(name, ctx), mx.nd.array(REAL.T, ctx, "float32")
    states = [RNG.random((5, width), np.float32) for width in block.state_widths]
    with mx.autograd.record():
        first = [mx.nd.array(state, ctx) for state in states]
        features, last, penalty = block.training_features(mx.nd.array(INPUTS.T, ctx), first, real)
        logits = block.decoder(features)
        losses = (-mx.nd.pick(logits.log_softmax(), mx.nd.array(LABELS.T, ctx)) * real).T
        half = (losses.sum() + (0 if penalty is None else penalty)) / 2
    half.backward()
    expected = take_gradients(block)

    path = block.runner(ctx, use_kernels)
    scored, _ = path.losses(ROWS, states)
    np.testing.assert_allclose(scored, losses.asnumpy(), atol=1e-5)
    total, carried = path.learn(ROWS, states, 0.5, 0, None)
    assert total == pytest.approx(scored.sum(), rel=1e-5)
    assert_same(take_gradients(block), expected)
    for ours, theirs in zip(carried, last, strict=True):
        np.testing.assert_allclose(ours[[1, 3]], theirs.asnumpy()[[1, 3]], atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_cpu_takes_the_packed_path_unless_the_block_is_a_subclass(name):
    block = make(name)
    assert not block.runner(mx.cpu()).uses_operators
    assert block.runner(mx.cpu(), use_kernels=False).uses_operators
    assert block.runner(mx.gpu()).uses_operators
    own = type("Own", (type(block),), {})(block.config)
    assert own.runner(mx.cpu()).uses_operators


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_after_a_prefix_gives_the_whole_rows_loss(name, use_kernels, monkeypatch):
    path, rows = make(name).runner(mx.cpu(), use_kernels), np.arange(4)
    ends = LENGTHS[:4] - 1
    expected = path.losses(ROWS)[0][rows, ends]
    monkeypatch.setattr(recurrent_states, "WINDOW_TOKENS", 8)
    states = path.state_kind.read([INPUTS[row, :end] for row, end in enumerate(ends)])
    logprobs = log_softmax(path.state_kind.step(INPUTS[rows, ends], states)[0])
    np.testing.assert_allclose(-logprobs[rows, LABELS[rows, ends]], expected, atol=1e-5)


def test_sampled_softmax_is_the_same_on_both_paths():
    block, found = make(), []
    candidates = CandidateSampler(np.arange(WORDS), 4).draw(LABELS[REAL], RNG)
    assert len(candidates.ids) < WORDS
    for use_kernels in (True, False):
        block.runner(mx.cpu(), use_kernels).learn(ROWS, None, 1, 0, candidates)
        found.append(take_gradients(block))
    assert_same(*found)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_long_rows_keep_their_whole_context(use_kernels, monkeypatch):
    path = make(layers=2).runner(mx.cpu(), use_kernels)
    whole, _ = path.losses(ROWS)
    monkeypatch.setattr(recurrent_states, "WINDOW_TOKENS", 10)
    np.testing.assert_allclose(path.losses(ROWS)[0], whole, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "rate"),
    # A step of this size would cross relu's kinks.
    [
        *((name, "dropout") for name in MODELS if name != "relu"),
        *(("awd", rate) for rate in DROP_RATES[1:]),
    ],
)
def test_packed_dropout_has_the_gradient_of_its_own_mask(name, rate):
    block = make(name, **{rate: 0.4}, **({"alpha": 0.0, "beta": 0.0} if name == "awd" else {}))
    path = block.runner(mx.cpu())

    def loss(seed=5):
        weights_of(block).refresh_version()
        return path.learn(ROWS, None, 1.0, seed, None)[0]

    assert loss(6) != loss() != pytest.approx(path.losses(ROWS)[0].sum())
    take_gradients(block)
    loss()
    for name, gradient in take_gradients(block).items():
        parameter, norm = named_parameters(block)[name], np.linalg.norm(gradient)
        start, ends = parameter.data().copy(), []
        for sign in (1, -1, 0):
            parameter.set_data(start + mx.nd.array(gradient / norm * 0.02 * sign))
            ends.append(loss())
        assert (ends[0] - ends[1]) / 0.04 == pytest.approx(norm, rel=0.02), name


def test_packed_awd_matches_its_twin_under_the_same_masks(monkeypatch):
    block, seed = make("awd", **dict.fromkeys(DROP_RATES, 0.3)), 9
    block.runner(mx.cpu()).learn(ROWS, None, 1.0, seed, None)
    packed = take_gradients(block)
    # The twin asks for masks of words, of embeddings, and then of each layer's weights and output.
    seeds = iter([seed - 1, seed, seed - 2, seed + 1, seed - 3, seed + 2, seed - 4, seed + 3])
    ranks = np.argsort(np.argsort(-LENGTHS, kind="stable"))

    def same_dropout(values, p, axes=()):
        mask = drop_out(np.ones(values.shape[-2:], np.float32), p, next(seeds))
        return values * mx.nd.array(mask[None, ranks] if axes else mask)

    monkeypatch.setattr("lmbucket.models.recurrent.awd._dropout", same_dropout)
    block.runner(mx.cpu(), False).learn(ROWS, None, 1.0, seed, None)
    assert_same(packed, take_gradients(block))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_dropout_acts_between_the_stock_layers(cell):
    block, seen = make(cell, layers=2, dropout=0.5), []
    block.layers[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].asnumpy()))
    block(mx.nd.array(INPUTS))
    with mx.autograd.record():
        block(mx.nd.array(INPUTS))
    assert (seen[0] == 0).mean() == 0
    assert 0.3 < (seen[1] == 0).mean() < 0.7


@pytest.mark.parametrize("use_kernels", [True, False])
def test_ids_past_the_vocabulary_are_refused(use_kernels):
    with pytest.raises(LmbucketError, match="outside the model's vocabulary of 23"):
        make().runner(mx.cpu(), use_kernels).losses((INPUTS + WORDS, LABELS, LENGTHS))
