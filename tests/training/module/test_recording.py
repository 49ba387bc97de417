"""A block that cannot be traced keeps its Python's meaning on the kernels.

The first-run check is off here, so that it cannot hand a wrong recording to MXNet.
"""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from lmbucket import BucketingModule, WindowIter
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights
from lmbucket.training.module.agreement import Check
from tests.training.module.blocks import nn, rnn
from tests.training.module.test_kernels import SENTENCES, batches, fitted


class Imperative(mx.gluon.Block):
    def __init__(self, body):
        super().__init__()
        self.body, self.calls, self.kept = body, 0, None
        self.embedding, self.rnn = nn.Embedding(10, 8), rnn.GRU(8)
        self.mix = nn.Dense(8, flatten=False)
        self.decoder = nn.Dense(10, flatten=False, in_units=8, params=self.embedding.params)

    def forward(self, ids):
        assert ids.shape
        self.calls += 1
        return self.decoder(self.body(self, ids, self.mix(self.rnn(self.embedding(ids)))))


def indexing(self, ids, flow):
    last, odd = flow[-1], flow[:, :, 1::2]
    return (
        flow + last * flow[1:2] + odd.mean() + flow[:, 0].T.mean() + flow[0, 1, 2] + flow[[0, 2]][1]
    )


def reading_the_data(self, ids, flow):
    return flow * int((ids != 0).sum().asscalar()) / 20


def reading_its_values(self, ids, flow):
    return self.mix(flow / float(flow.abs().max().asscalar()))


def reading_now_and_then(self, ids, flow):
    if self.calls % 4 == 0:
        flow.asnumpy()
    return self.mix(flow)


def reusing_a_buffer(self, ids, flow):
    scale = mx.nd.ones((1, 1, 8))
    if mx.autograd.is_recording():  # where MXNet's own backward pass would read the later values
        return flow * scale
    first = flow * scale
    scale[:, :, :4] = np.arange(4)
    second = flow * scale
    scale += 1
    return first + second * scale


def writing_through_a_view(self, ids, flow):
    doubled = flow * 2
    if not mx.autograd.is_recording():
        flat, row = flow.reshape((-1, 8)), flow[1, :]
        flat[0], row[:] = 1, 2
        flow *= 3
    return flow + doubled


def keeping_a_mean(self, ids, flow):
    before, self.kept = self.kept, flow.mean(axis=(0, 1)).detach()
    return flow if before is None else flow + before


def pausing(self, ids, flow):
    with mx.autograd.pause():
        constant = self.mix(flow)
    return flow * constant


def clipping_a_weight(self, ids, flow):
    before = self.mix(flow.detach()) if not mx.autograd.is_recording() else 0
    with mx.autograd.pause():
        bias = self.mix.bias.data()
        bias[:] = bias.clip(-0.01, 0.01)
    return self.mix(flow) + before


class Reversal(mx.autograd.Function):
    def forward(self, flow):
        return flow.copy()

    def backward(self, gradient):
        return -gradient


def keeping_a_view_of_a_weight(self, ids, flow):
    if self.kept is None:
        self.kept = self.mix.weight.data().detach()[1]
    return flow * self.kept


def keeping_a_column_of_a_weight(self, ids, flow):
    self.kept = self.mix.weight.data()[:, 0]
    return flow * self.kept


def trying_a_shape(self, ids, flow):
    with suppress(ValueError, mx.MXNetError):
        flow = flow.reshape(3, -1, 77)
    return flow


def filling_a_buffer(self, ids, flow):
    buffer = mx.nd.zeros(flow.shape)
    with mx.autograd.pause():
        buffer[:] = flow
    return flow + buffer


def choosing_ids(self, ids, flow):
    return flow + self.embedding(flow.detach().argmax(axis=-1))


BODIES = [
    indexing,
    reading_the_data,
    reading_its_values,
    reading_now_and_then,
    reusing_a_buffer,
    writing_through_a_view,
    keeping_a_mean,
    pausing,
    clipping_a_weight,
    choosing_ids,
    keeping_a_view_of_a_weight,
    filling_a_buffer,
    keeping_a_column_of_a_weight,
    trying_a_shape,
    lambda self, ids, flow: flow + Reversal()(self.mix(flow)),
    lambda self, ids, flow: mx.nd.dot(flow.astype("float32").copy(), self.mix.weight.data().T),
    lambda self, ids, flow: flow + mx.nd.contrib.boolean_mask(flow[0], mx.nd.ones(len(flow[0]))),
]
WITHOUT_READING = (indexing, reading_the_data, reusing_a_buffer, keeping_a_mean, choosing_ids)


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(Check, "__call__", lambda *_: None)


def assert_as_on_mxnet(make, data=batches, **options):
    ours, history = fitted(make(), data(), None, **options)
    plain, expected = fitted(make(), data(), False, hybridize=False, **options)
    assert history == [pytest.approx(epoch, rel=1e-4) for epoch in expected]
    assert ours.block.calls == plain.block.calls
    for name, weights in get_weights(plain.block).items():
        np.testing.assert_allclose(get_weights(ours.block)[name], weights, atol=1e-4, err_msg=name)
    return [str(swap) for swap in ours.swaps]


@pytest.mark.parametrize("body", BODIES)
def test_it_trains_and_scores_as_on_mxnet_alone(body):
    said = assert_as_on_mxnet(lambda: Imperative(body))
    assert "FullyConnected of embedding.weight: kernels" in said
    assert not any("whole block" in line for line in said)
    if body in WITHOUT_READING:
        assert not any("reads values" in line for line in said)
    elif body is reading_its_values:
        assert any(line.startswith("RNN") and "reads values" in line for line in said)


def test_rows_are_split_over_contexts():
    assert_as_on_mxnet(lambda: Imperative(reading_now_and_then), ctx="cpu:0,cpu:1")
    assert mx.current_context() == mx.cpu(0)


def test_the_check_does_not_run_the_python_again(monkeypatch):
    monkeypatch.undo()

    def make():
        calls = count(1)
        block = Imperative(lambda self, ids, flow: flow / next(calls))
        block.initialize(mx.init.Constant(0.1))
        block(next(batches()).data[0])
        return block

    assert_as_on_mxnet(make)


def test_a_read_may_follow_frozen_parameters_and_fused_layers(monkeypatch):
    monkeypatch.undo()

    def body(self, ids, flow):
        flow = self.norm(self.cell.unroll(len(ids), flow, None, "TNC", True)[0])
        return self.cell.unroll(len(ids), flow / flow.max().asscalar(), None, "TNC", True)[0]

    def make():
        block = Imperative(body)
        block.norm, block.cell = nn.BatchNorm(2), rnn.LSTMCell(8)
        block.mix.weight.grad_req = block.mix.bias.grad_req = "null"
        return block

    said = assert_as_on_mxnet(make)
    assert any(line.startswith("RNN of cell.i2h_weight: kernels") for line in said)


def test_the_logits_themselves_may_be_read(monkeypatch):
    monkeypatch.undo()

    def make():
        block = Imperative(lambda self, ids, flow: flow[:100])
        block.decoder.register_forward_hook(lambda _, inputs, logits: logits.asnumpy())
        return block

    assert not any("whole block" in line for line in assert_as_on_mxnet(make))


def test_an_array_of_the_users_own_gets_its_gradient():
    def gradient(**options):
        gate = mx.nd.ones(8)
        gate.attach_grad()
        module = BucketingModule(Imperative(lambda self, ids, flow: flow * gate), **options)
        module.fit(batches(), optimizer="sgd")
        return gate.grad.asnumpy()

    np.testing.assert_allclose(gradient(), gradient(kernels=False), 1e-3, 1e-7)


class Stateful(mx.gluon.Block):
    """It carries its own state from window to window, as many scripts do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(10, 8), rnn.LSTMCell(8)
        self.decoder, self.states, self.calls = nn.Dense(10, flatten=False), None, 0

    def forward(self, ids):
        self.calls += 1
        flow, states = self.cell.unroll(len(ids), self.embedding(ids), self.states, "TNC", True)
        self.states = [state.detach() for state in states]
        return self.decoder(flow)


def test_a_state_that_the_block_keeps_comes_from_the_kernels():
    said = assert_as_on_mxnet(Stateful, lambda: WindowIter(np.concatenate(SENTENCES), 4, 5))
    assert any(line.startswith("RNN of cell.i2h_weight: kernels") for line in said)


def test_hooks_see_each_batch_once_and_can_keep_what_they_see(monkeypatch):
    monkeypatch.undo()

    def seen(**options):
        block, outputs = Imperative(lambda self, ids, flow: flow), []
        block.initialize(mx.init.Constant(0.1))
        block(next(batches()).data[0])
        block.mix.register_forward_hook(lambda _, inputs, output: outputs.append(output))
        module = BucketingModule(block, **options)
        module.fit(batches(), optimizer="sgd")
        return [mx.nd.array(output).asnumpy() for output in outputs], module.swaps

    outputs, swaps = seen()
    expected, *_ = seen(kernels=False)
    assert len(outputs) == 3 and any(swap.swapped for swap in swaps)
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, wanted, atol=1e-5)
