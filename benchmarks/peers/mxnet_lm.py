"""MXNet's stock bucketing module, over its own iterator with buckets 10 to 60."""

import contextlib
import io
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.workload import BATCH_SIZE, PAD, read_ptb
from lmbucket.backend import mx

BUCKETS = [10, 20, 30, 40, 50, 60]


def _iterator(corpora: str) -> tuple[int, Any]:
    words, (train,) = read_ptb(corpora, "train")
    np.random.seed(0)
    # The iterator makes the labels by shifting, so a row holds the closing eos as well.
    with contextlib.redirect_stdout(io.StringIO()):
        return words, mx.rnn.BucketSentenceIter(train, BATCH_SIZE, list(BUCKETS), PAD, layout="TN")


def _steps(iterator: Any, step: Callable[[Any], None]) -> Iterator[int]:
    """The real tokens of each few steps, which MXNet may overlap."""
    for batch in {batch.bucket_key: batch for batch in iterator}.values():
        step(batch)  # each bucket is bound before the clock starts
    while True:
        iterator.reset()
        while batches := list(islice(iterator, 2)):
            for batch in batches:
                step(batch)
            mx.nd.waitall()
            yield sum(int(np.count_nonzero(batch.label[0].asnumpy())) for batch in batches)


def bucketing_module(
    corpora: str, hidden: int, model: str, residual: bool = False
) -> Iterator[int]:
    words, iterator = _iterator(corpora)
    cell = mx.rnn.FusedRNNCell(hidden, num_layers=2, mode=model)

    def symbol(length: int) -> tuple[Any, tuple[str], tuple[str]]:
        embedded = mx.sym.Embedding(
            mx.sym.var("data"), input_dim=words, output_dim=hidden, name="in"
        )
        cell.reset()
        features, _ = cell.unroll(length, embedded, layout="TNC", merge_outputs=True)
        features = features + 0.5 * mx.sym.tanh(embedded) if residual else features
        logits = mx.sym.FullyConnected(features.reshape((-1, hidden)), num_hidden=words, name="out")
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

    return _steps(iterator, step)
