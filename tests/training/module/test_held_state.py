"""What a user's block, loss, data and callbacks hold and change is heeded, as in a plain loop."""

import random
from collections import namedtuple
from types import SimpleNamespace

import gluonnlp
import numpy as np
import pytest

from lmbucket import BucketingModule, LmbucketError
from lmbucket.backend import mx

nn = mx.gluon.nn
SGD = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 0.1}}
IDS, LABELS = [[1, 2, 3], [2, 3, 4]], [[2, 3, 4], [3, 4, 1]]


def batches(count):
    return [(mx.nd.array(IDS), mx.nd.array(LABELS))] * count


def weights(block):
    return [parameter.list_data()[0].asnumpy() for parameter in block.collect_params().values()]


def assert_same(block, other):
    for found, expected in zip(weights(block), weights(other), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


class Scaled(nn.HybridBlock):
    """`factor(block)` is Python's, and scales its features."""

    gain = 1.0

    def __init__(self, factor=lambda _: 1.0, **held):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.output = nn.Dense(5, flatten=False, in_units=4)
        self.factor = factor
        vars(self).update(held)
        mx.random.seed(0)
        self.initialize(mx.init.Uniform(0.5))

    def hybrid_forward(self, F, ids):
        return self.output(self.embedding(ids) * float(self.factor(self)))


def plain_loop(block, data, after=lambda: None, loss=None, optimizer="sgd"):
    trainer = mx.gluon.Trainer(block.collect_params(), optimizer, {"learning_rate": 0.1})
    for ids, labels in data:
        with mx.autograd.record():
            value = (loss or mx.gluon.loss.SoftmaxCELoss())(block(ids), labels).mean()
        value.backward()
        trainer.step(1)
        after()
    return block


def counted(block):
    block.held.calls["all"] += 1
    return block.held.calls["all"]


@pytest.mark.parametrize(
    ("held", "factor"),
    [
        (lambda: np.random.RandomState(2), lambda block: block.held.rand() > 0.3),
        (lambda: np.random.default_rng(2), lambda block: block.held.random()),
        (lambda: [random.Random(2)], lambda block: block.held[0].random()),
        (lambda: SimpleNamespace(calls={"all": 0}), counted),
    ],
)
def test_a_blocks_own_generator_or_counter_moves_once_a_step(held, factor):
    block = Scaled(factor, held=held())
    BucketingModule(block, kernels=True).fit(batches(5), **SGD)
    assert_same(block, plain_loop(Scaled(factor, held=held()), batches(5)))


class Config:
    gain = 1.0


@pytest.mark.parametrize("place", ["object", "array", "class"])
def test_a_callbacks_change_reaches_the_graph(place):
    def made():
        kind = type("Own", (Scaled,), {"gain": 1.0})
        held = {"config": Config(), "gains": np.ones(1)}
        block = kind(lambda block: block.config.gain * block.gains[0] * block.gain, **held)

        def change(_=None):
            block.gains *= 1 + (place == "array")
            block.config.gain *= 1 + (place == "object")
            kind.gain *= 1 + (place == "class")

        return block, change

    (block, change), (plain, plain_change) = made(), made()
    BucketingModule(block).fit(batches(3), batch_end_callback=change, **SGD)
    assert_same(block, plain_loop(plain, batches(3), plain_change))


def test_a_global_is_seen_at_the_next_call():
    gains = [1.0]
    module = BucketingModule(Scaled(lambda _: gains[0]))
    module.score(batches(1))
    gains[0] = 3.0
    assert module.score(batches(1)) == BucketingModule(Scaled(lambda _: 3)).score(batches(1))


def test_a_callbacks_change_reaches_the_loss():
    class Tempered(mx.gluon.loss.SoftmaxCELoss):
        heat = 1.0

        def hybrid_forward(self, F, logits, labels):
            return super().hybrid_forward(F, logits / self.heat, labels)

        def cool(self, _=None):
            self.heat /= 2

    block, loss, plain_loss = Scaled(), Tempered(), Tempered()
    BucketingModule(block, loss=loss).fit(batches(3), batch_end_callback=loss.cool, **SGD)
    assert_same(block, plain_loop(Scaled(), batches(3), plain_loss.cool, plain_loss))


def test_any_kind_of_bucket_key_has_its_own_graph():
    key = namedtuple("Key", "gain")
    ((ids, labels),) = batches(1)
    data = [mx.io.DataBatch([ids], [labels], bucket_key=key(gain)) for gain in (1, 3)]
    found = BucketingModule(Scaled(lambda block: block.bucket_key.gain, bucket_key=None)).predict(
        data
    )
    np.testing.assert_allclose(found[1].asnumpy(), Scaled(lambda _: 3)(ids).asnumpy(), atol=1e-5)


def test_a_callbacks_backward_pass_leaves_no_gradient_behind():
    block = Scaled()

    def saliency(_):
        with mx.autograd.record():
            outputs = block(mx.nd.array([[5, 6]]))
        outputs.backward()

    rate = SGD["optimizer_params"]
    BucketingModule(block).fit(batches(3), optimizer_params=rate, batch_end_callback=saliency)
    assert_same(block, plain_loop(Scaled(), batches(3), optimizer="adam"))


def test_a_layer_that_is_replaced_between_fits_is_trained():
    block = Scaled()
    module = BucketingModule(block)
    module.fit(batches(1))
    block.output = nn.Dense(5, flatten=False, in_units=4)
    block.output.initialize()
    module.fit(batches(1))
    assert block.output.bias.data().asnumpy().all()


def test_accumulating_copies_a_buffer_that_is_filled_again():
    def refilled():
        ids, labels = mx.nd.zeros((1, 3)), mx.nd.zeros((1, 3))
        for ids[0], labels[0] in zip(IDS, LABELS, strict=True):
            yield ids, labels

    BucketingModule(block := Scaled()).fit(refilled(), accumulate=2, **SGD)
    assert_same(block, plain_loop(Scaled(), batches(1)))


def test_an_iterable_is_reset_and_says_what_its_padding_is():
    class Batches:
        invalid_label, left = 4, 2

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return batches(1)[0]

        def reset(self):
            self.left = 2

    history = BucketingModule(Scaled()).fit(Batches(), num_epoch=2)
    assert [epoch["tokens"] for epoch in history] == [8, 8]


@pytest.mark.parametrize("inputs", [[[[1], [2], [3]]], [[1, 2, 3], [[1, 2]] * 3]])
def test_class_0_counts_whatever_the_inputs_shapes(inputs):
    class Classifier(Scaled):
        def hybrid_forward(self, F, *arrays):
            return self.output(self.embedding(arrays[-1]).sum(axis=1))

    data = [(*map(mx.nd.array, inputs), mx.nd.array([0, 1, 0]))]
    assert BucketingModule(Classifier(), invalid_label=0).score(data)["tokens"] == 3


def test_answers_come_in_the_datasets_order_or_are_refused():
    block = nn.Dense(1, use_bias=False, in_units=1)
    block.initialize(mx.init.One())
    module, values = BucketingModule(block), np.arange(8, dtype=np.float32)[:, None]
    sampler = gluonnlp.data.FixedBucketSampler([1, 5, 2, 6, 3, 7, 4, 8], 2, num_buckets=4)
    loader = gluonnlp.data.ShardedDataLoader([(x, 0) for x in values], batch_sampler=sampler)
    assert [x.asscalar() for x in module.predict(loader, in_order=True, has_labels=True)] == list(
        range(8)
    )
    for handling in ("roll_over", "discard"):
        data = mx.io.NDArrayIter(values, batch_size=3, last_batch_handle=handling)
        with pytest.raises(LmbucketError, match=r"in_order|in order"):
            module.predict(data, in_order=True)


def test_a_decoders_answers_are_as_long_as_its_targets():
    class Translator(Scaled):
        def hybrid_forward(self, F, source, target):
            summary = self.embedding(source).sum(axis=1, keepdims=True)
            return self.output(F.broadcast_add(self.embedding(target), summary))

    module = BucketingModule(Translator(), invalid_label=0)
    target = mx.nd.array([[1, 2, 0], [1, 2, 3]])
    as_wide, narrower = mx.nd.array([[1, 2, 3], [1, 0, 0]]), mx.nd.array([[1, 2], [1, 0]])
    answers = module.predict([(as_wide, target), (narrower, target)], in_order=True)
    assert list(map(len, answers)) == [2, 3, 2, 3]
    with pytest.raises(LmbucketError, match="input 1 or of input 2"):
        module.predict([(as_wide, target)], in_order=True)


def test_each_contexts_statistics_and_a_metrics_arrays_resume(tmp_path, no_report):
    def fit(out, stop=None):
        def interrupt(place):
            if place.nbatch == stop:
                raise KeyboardInterrupt

        block = nn.HybridSequential()
        block.add(nn.Embedding(7, 4), nn.BatchNorm(axis=2), nn.Dense(5, flatten=False))
        module = BucketingModule(block, [mx.cpu(0), mx.cpu(1)])
        options = {"eval_metric": "pcc", "checkpoint_every": 1, "batch_end_callback": interrupt}
        data = [(mx.nd.array(IDS), mx.nd.array(LABELS) * (n % 2)) for n in range(4)]
        return module.fit(data, batches(1), out=tmp_path / out, **options, **SGD)

    with pytest.raises(KeyboardInterrupt):
        fit("paused", stop=2)
    assert fit("paused") == fit("whole")


def test_what_cannot_work_is_named():
    with pytest.raises(LmbucketError, match="optimizer_params do not suit 'adam'"):
        BucketingModule(Scaled()).fit(batches(1), optimizer_params={"lr": 0.1})
    block = nn.HybridSequential()
    block.add(nn.Embedding(7, 4), mx.gluon.rnn.GRU(5, layout="NTC"), nn.HybridLambda("BlockGrad"))
    with pytest.raises(LmbucketError, match="no gradient reaches any parameter"):
        BucketingModule(block).fit(batches(1))
    block = nn.HybridSequential()
    block.add(nn.Embedding(7, 5, sparse_grad=True))
    with pytest.raises(LmbucketError, match="leave out accumulate, or sparse_grad"):
        BucketingModule(block).fit(batches(2), accumulate=2)
