"""MXNet's two stock recipes, over its own iterator with buckets 10 to 60."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workload
from benchmarks.workload import BATCH_SIZE, PAD, read_ptb
from lmbucket.backend import gluonnlp, mx

BUCKETS = [10, 20, 30, 40, 50, 60]


def _iterator(corpora: str) -> tuple[int, Any]:
    words, (train,) = read_ptb(corpora, "train")
    np.random.seed(0)
    # The iterator makes the labels by shifting, so a row holds the closing eos as well.
    with contextlib.redirect_stdout(io.StringIO()):
        return words, mx.rnn.BucketSentenceIter(train, BATCH_SIZE, list(BUCKETS), PAD, layout="TN")


def _timed(iterator: Any, step: Callable[[Any], None], batches: int) -> dict[str, float]:
    def counted(batch: Any) -> int:
        step(batch)
        return int(np.count_nonzero(batch.label[0].asnumpy()))

    each_bucket = {batch.bucket_key: batch for batch in iterator}  # bound before the clock starts
    iterator.reset()
    return workload.tokens_per_second(
        iterator, counted, batches, each_bucket.values(), mx.nd.waitall
    )


def bucketing_module(corpora: str, width: int, batches: int) -> dict[str, float]:
    words, iterator = _iterator(corpora)
    cell = mx.rnn.FusedRNNCell(width, num_layers=2, mode="lstm")

    def symbol(length: int) -> tuple[Any, tuple[str], tuple[str]]:
        embedded = mx.sym.Embedding(
            mx.sym.var("data"), input_dim=words, output_dim=width, name="in"
        )
        cell.reset()
        features, _ = cell.unroll(length, embedded, layout="TNC", merge_outputs=True)
        logits = mx.sym.FullyConnected(features.reshape((-1, width)), num_hidden=words, name="out")
        labels = mx.sym.var("softmax_label").reshape((-1,))
        loss = mx.sym.SoftmaxOutput(logits, labels, use_ignore=True, ignore_label=PAD)
        return loss, ("data",), ("softmax_label",)

    module = mx.mod.BucketingModule(symbol, iterator.default_bucket_key)
    module.bind(iterator.provide_data, iterator.provide_label)
    module.init_params(mx.init.Uniform(0.1))
    module.init_optimizer(optimizer="sgd", optimizer_params={"learning_rate": 0.01})

    def step(batch: Any) -> None:  # the module has no global-norm clipping, so it is spared that
        module.forward_backward(batch)
        module.update()

    return _timed(iterator, step, batches)


def gluon(corpora: str, width: int, batches: int) -> dict[str, float]:
    words, iterator = _iterator(corpora)
    model = gluonnlp().model.train.StandardRNN("lstm", words, width, width, 2, 0.0, False)
    model.initialize(mx.init.Uniform(0.1))
    loss = mx.gluon.loss.SoftmaxCELoss()
    for block in (model, loss):
        block.hybridize(static_alloc=True)
    parameters = model.collect_params()
    trainer = mx.gluon.Trainer(parameters, "sgd", {"learning_rate": 1.0})
    state = model.begin_state(batch_size=BATCH_SIZE, func=mx.nd.zeros)

    def step(batch: Any) -> None:
        labels = batch.label[0].reshape((-1, 1))
        real = labels != PAD
        with mx.autograd.record():
            logits = model(batch.data[0], state)[0].reshape((-3, 0))
            mean = loss(logits, labels, real).sum() / real.sum()
        mean.backward()
        mx.gluon.utils.clip_global_norm([each.grad() for each in parameters.values()], 0.25)
        trainer.step(1)

    return _timed(iterator, step, batches)
