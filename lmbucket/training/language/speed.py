"""Measures whether a run is limited by its model or by its data."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, repeat
from typing import Any

from more_itertools import consume

from lmbucket.backend import mx, parse_contexts
from lmbucket.errors import log
from lmbucket.iterators.stream_iter import StreamIter
from lmbucket.training.job import Job
from lmbucket.training.language.job import language_job
from lmbucket.training.language.settings import SpeedSettings
from lmbucket.training.loop import Loop, Turn, stream_turns
from lmbucket.training.optimizer import LearningRateSchedule
from lmbucket.training.parallel.group import WorkerGroup
from lmbucket.training.run import new_loop
from lmbucket.training.settings import RunSettings

_WARM_UP_TURNS = 2
_OF_A_WHOLE_RUN = {"out", "epochs", "max_steps", "patience", "schedule", "warmup", "tensorboard"}
_OF_A_WHOLE_RUN |= {"checkpoint_every", "checkpoint_minutes", "keep_checkpoints"}


def timed_loop(
    settings: RunSettings, make_job: Callable[[Any, list[mx.Context]], Job] = language_job
) -> tuple[Loop, Job]:
    """Returns a loop to time, and its job.

    Its learning rate is small, since one batch over and over could diverge at the usual one.
    """
    group = WorkerGroup(parse_contexts(settings.ctx))
    job = make_job(settings, group.contexts)
    schedule = LearningRateSchedule(settings.rates.lr / 100)
    return Loop(new_loop(settings, job, group).learner, schedule), job


def step_tokens(loop: Loop, turns: Iterator[Turn]) -> Iterator[int]:
    """Takes a step for each turn, and yields its tokens. It neither validates nor saves."""
    for turn in turns:
        before = loop.progress.tokens
        loop.run(iter([turn]))
        yield loop.progress.tokens - before


def _rate(tokens: Iterator[int], seconds: float) -> float:
    """Returns tokens a second, from drawing on `tokens` for about `seconds`."""
    consume(tokens, _WARM_UP_TURNS)
    done = 0
    began = time.perf_counter()
    while not done or time.perf_counter() - began < seconds:
        done += next(tokens)
    mx.nd.waitall()
    return done / (time.perf_counter() - began)


def run(settings: SpeedSettings) -> dict[str, Any]:
    if idle := sorted(_OF_A_WHOLE_RUN.intersection(settings.given)):
        log.info("speed times single steps, which do not depend on %s", ", ".join(idle))
    loop, job = timed_loop(settings)
    seconds = settings.seconds
    with closing(stream_turns(job.stream, settings.accumulate)) as turns:
        first_turn = Turn(0, next(turns).batches)
        model_rate = _rate(step_tokens(loop, repeat(first_turn)), seconds)
        real_rate = _rate(step_tokens(loop, turns), seconds)
        data_rate = _rate((sum(map(job.task.tokens, turn.batches)) for turn in turns), seconds / 5)
    names = ["inputs", "labels", "lengths"]
    ctx = loop.learner.group.contexts[0]
    served = StreamIter(job.stream, names, layout=settings.layout, ctx=ctx)
    lengths = (batch.data[2].asnumpy().sum() for batch in chain.from_iterable(repeat(served)))
    return {
        "dummy_tokens_per_second": model_rate,
        "real_tokens_per_second": real_rate,
        "iterator_tokens_per_second": data_rate,
        "iterator_share_of_time": min(1.0, real_rate / data_rate),
        "limited_by": "iterator" if data_rate < model_rate else "model",
        "layout": settings.layout,
        "data_iter_tokens_per_second": _rate(map(int, lengths), seconds / 5),
    }
