"""How long a run is, and its learning rate at each step."""

import math

from lmbucket.batching.batch import Batch
from lmbucket.batching.stream import Stream
from lmbucket.training.settings import DEFAULT_EPOCHS, RunSettings

PLATEAU_FACTOR = 0.25


class Schedule:
    """`horizon` is the step at which the rate reaches zero, and `stop` the one to stop at."""

    def __init__(self, settings: RunSettings, stream: Stream[Batch]) -> None:
        self._settings = settings
        if settings.epochs is None and settings.max_steps is not None:
            self.horizon = settings.max_steps
        else:
            # A step never spans two epochs, so the last of each may have fewer batches.
            self.horizon = sum(
                -(-(stream.epoch_start(n + 1) - stream.epoch_start(n)) // settings.accumulate)
                for n in range(settings.epochs or DEFAULT_EPOCHS)
            )
        self.stop = min(self.horizon, settings.max_steps or self.horizon)
        self._warmup = min(100, self.horizon // 10) if settings.warmup is None else settings.warmup

    def rate(self, steps_done: int, plateaus: int = 0) -> float:
        peak = self._settings.resolved("lr")
        if self._settings.schedule == "plateau":
            peak *= PLATEAU_FACTOR**plateaus
        if steps_done < self._warmup:
            return peak * (steps_done + 1) / self._warmup
        elapsed = (steps_done - self._warmup) / (self.horizon - self._warmup)
        falls = {"linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
        return peak * falls.get(self._settings.schedule, 1.0)
