"""The C path, and the stock path with and without the fused loss, against plain Gluon."""

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.candidates import CandidateSampler
from lmbucket.models import path as path_module
from lmbucket.models.packed_path import PackedPath
from lmbucket.models.paths import choose_path
from lmbucket.models.recurrent import RecurrentConfig, RecurrentLM
from lmbucket.models.weights import named_parameters

WORDS = 23
RNG = np.random.default_rng(0)
INPUTS, LABELS = RNG.integers(WORDS, size=(2, 5, 7), dtype=np.int32)
LENGTHS = np.array([3, 7, 1, 7, 0], np.int32)
REAL = np.arange(7) < LENGTHS[:, None]


def make(ctx=None, **options):
    block = RecurrentLM(RecurrentConfig(vocab_size=WORDS, **{"embed": 6, "hidden": 9, **options}))
    block.initialize_weights(1, [ctx or mx.cpu()])
    block.collect_params().setattr("grad_req", "add")
    return block


def take_gradients(block):
    found = {name: each.list_grad()[0].asnumpy() for name, each in named_parameters(block).items()}
    block.collect_params().zero_grad()
    return found


def assert_same(found, expected):
    for name, gradient in expected.items():
        assert gradient.any(), name
        np.testing.assert_allclose(found[name], gradient, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    "ctx", [mx.cpu(1), pytest.param(mx.gpu(0), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"layers": 3}, {"embed": 9}, {"tie": False}, {"cell": "gru", "layers": 2}, {"cell": "rnn"}],
    ids=str,
)
def test_losses_gradients_and_states_match_plain_gluon(ctx, tuned, options):
    block = make(ctx, **options)
    states = [RNG.random((5, width), np.float32) for width in block.state_widths]
    with mx.autograd.record():
        logits, last = block(mx.nd.array(INPUTS.T, ctx), [mx.nd.array(s, ctx) for s in states])
        losses = -mx.nd.pick(logits.log_softmax(), mx.nd.array(LABELS.T, ctx)).T
        losses = losses * mx.nd.array(REAL, ctx, "float32")
    (losses).backward(mx.nd.ones_like(losses) / 2)
    expected = take_gradients(block)

    path = choose_path(block, ctx, tuned)
    scored, _ = path.losses(INPUTS, LABELS, LENGTHS, states)
    np.testing.assert_allclose(scored, losses.asnumpy(), atol=1e-5)
    total, carried = path.learn(INPUTS, LABELS, LENGTHS, states, 0.5, seed=0)
    assert total == pytest.approx(scored.sum(), rel=1e-5)
    assert_same(take_gradients(block), expected)
    for ours, theirs in zip(carried, last, strict=True):
        np.testing.assert_allclose(ours[[1, 3]], theirs.asnumpy()[[1, 3]], atol=1e-5)


def test_only_an_lstm_on_a_cpu_takes_the_packed_path():
    assert isinstance(choose_path(make(), mx.cpu()), PackedPath)
    assert not isinstance(choose_path(make(), mx.cpu(), tuned=False), PackedPath)
    assert not isinstance(choose_path(make(), mx.gpu()), PackedPath)


def test_sampled_softmax_is_the_same_on_both_paths():
    block, found = make(), []
    candidates = CandidateSampler(np.arange(WORDS), 4).draw(LABELS[REAL], RNG)
    assert len(candidates.ids) < WORDS
    for tuned in (True, False):
        choose_path(block, mx.cpu(), tuned).learn(INPUTS, LABELS, LENGTHS, None, 1, 0, candidates)
        found.append(take_gradients(block))
    assert_same(*found)


@pytest.mark.parametrize("tuned", [True, False])
def test_long_rows_keep_their_whole_context(tuned, monkeypatch):
    path = choose_path(make(layers=2), mx.cpu(), tuned)
    whole, _ = path.losses(INPUTS, LABELS, LENGTHS)
    monkeypatch.setattr(path_module, "WINDOW_TOKENS", 10)
    np.testing.assert_allclose(path.losses(INPUTS, LABELS, LENGTHS)[0], whole, atol=1e-5)


def test_packed_dropout_has_the_gradient_of_its_own_mask():
    block = make(layers=2, dropout=0.4)
    path = choose_path(block, mx.cpu())

    def loss(seed=5):
        return path.learn(INPUTS, LABELS, LENGTHS, None, 1.0, seed)[0]

    assert loss(6) != loss() != pytest.approx(path.losses(INPUTS, LABELS, LENGTHS)[0].sum())
    take_gradients(block)
    loss()
    for name, gradient in take_gradients(block).items():
        parameter, norm = named_parameters(block)[name], np.linalg.norm(gradient)
        start, ends = parameter.data().copy(), []
        for sign in (1, -1, 0):
            parameter.set_data(start + mx.nd.array(gradient / norm * 0.05 * sign))
            ends.append(loss())
        assert (ends[0] - ends[1]) / 0.1 == pytest.approx(norm, rel=0.02), name


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_dropout_acts_between_the_stock_layers(cell):
    block, seen = make(cell=cell, layers=2, dropout=0.5), []
    block.layers[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].asnumpy()))
    block(mx.nd.array(INPUTS))
    with mx.autograd.record():
        block(mx.nd.array(INPUTS))
    assert (seen[0] == 0).mean() == 0
    assert 0.3 < (seen[1] == 0).mean() < 0.7


@pytest.mark.parametrize("tuned", [True, False])
def test_ids_past_the_vocabulary_are_refused(tuned):
    with pytest.raises(LmbucketError, match="outside the model's vocabulary of 23"):
        choose_path(make(), mx.cpu(), tuned).losses(INPUTS + WORDS, LABELS, LENGTHS)
