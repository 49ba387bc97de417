"""The one training loop, of `train`, `pretrain`, `speed` and `BucketingModule.fit`."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from lmbucket.batching.cursor import EpochCursor
from lmbucket.batching.stream import Batch, Stream
from lmbucket.reports.progress import Metrics, Progress
from lmbucket.training.learner import Learner, StepResult
from lmbucket.training.optimizer import LearningRateSchedule


class Turn(NamedTuple):
    """A step's batches. Data that finds its end only by trying ends an epoch with an empty turn."""

    epoch: int
    batches: Sequence[Batch]
    ends_epoch: bool = False


def stream_turns(stream: Stream[Batch], accumulate: int = 1) -> Generator[Turn, None, None]:
    """Yields turns from the stream's position on, without end. A thread collates them ahead."""
    with closing(EpochCursor(stream, prefetch=2)) as cursor:
        while True:
            epoch = stream.epoch_of(stream.position)
            yield Turn(epoch, list(islice(cursor, accumulate)), cursor.at_end)
            if cursor.at_end:
                cursor.reset()


class Observer:
    def votes(self) -> Mapping[str, float]:
        """Returns flags for the next step, whose result has them summed over the workers."""
        return {}

    def after(self, turn: Turn, result: StepResult | None) -> None:
        """Called once the turn's step, and any validation, are in the progress."""


@dataclass
class Loop:
    learner: Learner
    schedule: LearningRateSchedule
    validate: Callable[[], Metrics] = dict
    progress: Progress = field(default_factory=Progress)
    log_every: int = 50
    patience: int | None = None
    runs_ahead: bool = False  # whether a device's results are read a step late, to keep it busy
    latest: StepResult | None = None  # that has been read
    _unread: list[StepResult] = field(default_factory=list)

    @property
    def stopped_early(self) -> bool:
        return self.patience is not None and self.progress.stale_epochs >= self.patience

    def run(self, turns: Iterator[Turn], observer: Observer | None = None) -> None:
        if observer is None:
            observer = Observer()
        progress = self.progress
        while progress.step < self.schedule.stop and not self.stopped_early:
            began = time.monotonic()
            turn = next(turns, None)
            if turn is None:
                break
            result = self._step(turn, observer.votes(), began) if turn.batches else None
            if turn.ends_epoch:
                self.settle()
                progress.record_epoch(turn.epoch, self.validate())
            elif progress.step == self.schedule.horizon:
                progress.beats_best(self.validate())
            observer.after(turn, result)
        self.settle()

    def settle(self, leaving: int = 0) -> None:
        """Reads the pending steps' losses into the progress, but for the last `leaving` steps."""
        if due := self._unread[: len(self._unread) - leaving]:
            del self._unread[: len(due)]
            self.learner.read(due)
            for result in due:
                self.progress.add_losses(result.losses)
            self.latest = due[-1]

    def _step(self, turn: Turn, votes: Mapping[str, float], began: float) -> StepResult:
        progress = self.progress
        number = progress.step + 1
        rate = self.schedule.rate(progress.step, progress.plateaus)
        result = self.learner.step(turn.batches, number, rate, votes)
        is_logged = number % self.log_every == 0 or number == self.schedule.stop
        may_wait = self.runs_ahead and result.pending is not None
        self._unread.append(result)
        is_needed_now = is_logged or turn.ends_epoch
        self.settle(leaving=1 if may_wait and not is_needed_now else 0)
        tokens = sum(map(self.learner.task.tokens, turn.batches))
        progress.count_step(
            [batch.source for batch in turn.batches], tokens, time.monotonic() - began
        )
        if is_logged:
            progress.record_steps(turn.epoch, rate, result.norm)
        return result
