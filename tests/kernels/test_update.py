import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.kernels.update import FusedUpdate, Rule, StockUpdate


@pytest.mark.parametrize("kind", [FusedUpdate, StockUpdate])
@pytest.mark.parametrize("shape", [(1,), (7, 5), (523, 41)])
def test_adamw_follows_the_textbook(variant, kind, shape):
    rng = np.random.default_rng(0)
    expected, mean, variance = rng.normal(size=shape), 0, 0
    weight, moments = mx.nd.array(expected), [mx.nd.zeros(shape), mx.nd.zeros(shape)]
    for step in (1, 2, 3):
        raw = rng.normal(size=shape)
        gradient = mx.nd.array(raw)
        kind(weight, gradient, moments).apply(
            Rule(0.5, 0.1, 0.99).unbiased(step, with_epsilon=True)
        )
        mean, variance = 0.9 * mean + 0.1 * raw / 2, 0.999 * variance + 0.001 * (raw / 2) ** 2
        direction = mean / (1 - 0.9**step) / (np.sqrt(variance / (1 - 0.999**step)) + 1e-8)
        expected = 0.99 * expected - 0.1 * direction
        assert not gradient.asnumpy().any()
    np.testing.assert_allclose(weight.asnumpy(), expected, atol=2e-5)


@pytest.mark.parametrize("decay", [0, 0.2])
def test_adam_moves_rows_that_have_had_a_gradient_or_never_one(variant, decay):
    start, *raws = np.random.default_rng(0).normal(size=(4, 9, 43))
    results = []
    for kind in (FusedUpdate, StockUpdate):
        weight, moments = mx.nd.array(start), [mx.nd.zeros(start.shape) for _ in range(2)]
        for step, raw in enumerate(raws, 1):
            gradient = mx.nd.array(raw * (np.arange(9) == 2 * step)[:, None])
            rule = Rule(0.5, 0.1, 1 if decay else 0.9, decay).unbiased(step, with_epsilon=True)
            kind(weight, gradient, moments).apply(rule)
            assert not gradient.asnumpy().any()
        results.append([array.asnumpy() for array in (weight, *moments)])
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("kind", [FusedUpdate, StockUpdate])
@pytest.mark.parametrize("shrink", [1, 0.9])
@pytest.mark.parametrize("rows", [None, np.arange(1, 900, 2, dtype=np.int32)], ids=["all", "some"])
def test_sgd_and_the_norm(variant, kind, shrink, rows):
    start, raw = np.random.default_rng(0).normal(size=(2, 901, 43))
    raw[::2] = 0
    weight, gradient = mx.nd.array(start), mx.nd.array(raw)
    update = kind(weight, gradient)
    squares = update.sum_of_squares(rows)
    squares = squares.asscalar() if kind is StockUpdate else squares
    assert squares == pytest.approx((raw**2).sum(), rel=1e-4)
    update.apply(Rule(0.25, 2.0, shrink), rows)
    np.testing.assert_allclose(weight.asnumpy(), shrink * start - raw / 2, atol=1e-6)
    assert not gradient.asnumpy().any()


@pytest.mark.parametrize("kind", [FusedUpdate, StockUpdate])
def test_momentum_and_decay_move_rows_without_a_gradient_too(variant, kind):
    (expected, raw), velocity = np.random.default_rng(0).normal(size=(2, 9, 43)), 0
    raw[1:] = 0
    weight, gradient = mx.nd.array(expected), mx.nd.array(raw)
    update = kind(weight, gradient, [mx.nd.zeros(raw.shape)])
    for _ in range(3):
        update.apply(Rule(0.5, 0.1, 1, 0.2, 0.7, keeps_gradient=True), np.zeros(1, np.int32))
        velocity = 0.7 * velocity - 0.1 * (0.5 * raw + 0.2 * expected)
        expected = expected + velocity
    np.testing.assert_allclose(weight.asnumpy(), expected, atol=1e-6)
