"""Is a run limited by its model or by its data?"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from lmbucket.backend import mx, parse_contexts
from lmbucket.batching.batch import Batch
from lmbucket.io.dummy import DummyIter
from lmbucket.io.stream_iter import StreamIter
from lmbucket.training.language_job import language_job
from lmbucket.training.language_settings import SpeedSettings
from lmbucket.training.learner import Learner
from lmbucket.training.team import Team

_WARM_UP_BATCHES = 2


def _endless(iterator: mx.io.DataIter) -> Iterator[mx.io.DataBatch]:
    while True:
        yield from iterator
        iterator.reset()


def _rate(iterator: mx.io.DataIter, use: Callable[[Any], int], seconds: float) -> float:
    batches = _endless(iterator)
    for _ in range(_WARM_UP_BATCHES):
        use(next(batches))
    tokens, began = 0, time.perf_counter()
    while not tokens or time.perf_counter() - began < seconds:
        tokens += use(next(batches))
    mx.nd.waitall()
    return tokens / (time.perf_counter() - began)


def run(settings: SpeedSettings) -> dict[str, Any]:
    team = Team(parse_contexts(settings.ctx))
    job = language_job(settings, team.contexts)
    learner = Learner(job.task, settings, team)
    names = list(job.stream.batch_at(0).arrays)
    real = StreamIter(job.stream, names, layout=settings.layout, ctx=team.contexts[0])
    steps = 0

    def fetch(served: mx.io.DataBatch) -> int:
        return int(served.data[names.index("lengths")].asnumpy().sum())

    def learn(served: mx.io.DataBatch) -> int:
        nonlocal steps
        arrays = {name: array.asnumpy() for name, array in zip(names, served.data, strict=True)}
        if settings.layout == "TN":
            arrays = {name: array.T for name, array in arrays.items()}
        batch, steps = Batch(arrays, served.index, served.bucket_key), steps + 1
        # A small rate, since one batch over and over could diverge at the usual one.
        learner.step([batch], steps, settings.resolved("lr") / 100)
        return job.task.tokens(batch)

    model_rate = _rate(DummyIter(real), learn, settings.seconds)
    real_rate = _rate(real, learn, settings.seconds)
    iterator_rate = _rate(real, fetch, settings.seconds / 5)
    return {
        "dummy_tokens_per_second": model_rate,
        "real_tokens_per_second": real_rate,
        "iterator_tokens_per_second": iterator_rate,
        "iterator_share_of_time": min(1.0, real_rate / iterator_rate),
        "layout": settings.layout,
        "limited_by": "iterator" if iterator_rate < model_rate else "model",
    }
