"""The kernels keep views of a block's arrays, on which MXNet's engine may still have work."""

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.kernels.update import FusedUpdate, Rule
from lmbucket.models.bert.runner import Rows
from lmbucket.models.weights import named_parameters, weights_of
from tests.inference.models import random_model

IDS = np.array([[3, 4, 5], [6, 7, 8]], np.int32)
LENGTHS = np.array([3, 3], np.int32)
KINDS = ["lstm", "gpt", "bert"]


def late_zero():
    """The engine holds back whatever reads it, for far longer than a tiny model's step takes."""
    square = mx.nd.zeros((1200, 1200))
    return mx.nd.dot(square, square).sum()


def learner(kind):
    """A block, its packed runner, and a step that adds a gradient and returns its loss."""
    block = random_model(kind, dropout=0.0, **{"output_bias": True} if kind == "gpt" else {}).block
    block.collect_params().setattr("grad_req", "add")
    if kind != "bert":
        runner = block.runner(mx.cpu())
        return block, runner, lambda: runner.learn((IDS, IDS, LENGTHS), None, 1.0, 0, None)[0]
    runner = block.runner(mx.cpu(), True, "float32", trains=True)

    def step():
        encoded = runner.body.encode(Rows(IDS, IDS % 2, LENGTHS), (np.arange(2),) * 2, seed=0)
        return runner.learn(encoded, IDS[:, 0], 1.0)

    return block, runner, step


def gradients(block):
    return np.concatenate([p.grad().asnumpy().ravel() for p in named_parameters(block).values()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_waits_for_a_queued_reader_and_for_zero_grad(kind):
    block, _, step = learner(kind)
    step()
    once, bias = gradients(block), block.decoder.bias.grad()
    before = bias.asnumpy()
    read_late = bias + late_zero()
    step()
    np.testing.assert_array_equal(read_late.asnumpy(), before)

    read_late = bias + late_zero()
    block.collect_params().zero_grad()  # behind that reader
    step()
    np.testing.assert_array_equal(gradients(block), once)


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_reads_weights_that_are_queued_or_in_new_arrays(kind, replaces):
    def change(block):
        if replaces:
            block.collect_params().reset_ctx(mx.cpu())
        bias = block.decoder.bias
        bias.set_data(mx.nd.arange(bias.shape[0]) + late_zero())

    changed_first, _, expected_step = learner(kind)
    change(changed_first)
    expected = expected_step()
    block, _, step = learner(kind)
    assert step() != expected
    change(block)
    weights_of(block).refresh_version()
    assert step() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_finds_the_gradients_that_setting_grad_req_made(kind):
    block, _, step = learner(kind)
    step()
    once = gradients(block)
    for request in ("null", "add"):
        block.collect_params().setattr("grad_req", request)
    step()
    np.testing.assert_array_equal(gradients(block), once)


def test_an_update_waits_for_queued_writers_and_readers():
    weight, gradient = mx.nd.ones((2, 2)), mx.nd.zeros((2, 2))
    update = FusedUpdate(weight, gradient)
    gradient[:] = mx.nd.ones((2, 2)) + late_zero()
    assert update.sum_of_squares() == 4
    read_late = weight + late_zero()
    update.apply(Rule(clip=1, rate=0.25))
    assert (read_late.asnumpy() == 1).all() and (weight.asnumpy() == 0.75).all()
