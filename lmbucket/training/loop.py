"""The one training loop: steps, epoch ends and checkpoints."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from lmbucket.batching.batch import Batch
from lmbucket.batching.prefetch import prefetch
from lmbucket.errors import Interrupted
from lmbucket.models.folder import save_model
from lmbucket.training.checkpoints import Arrays, Checkpoints, Header, flatten, regroup
from lmbucket.training.job import Job
from lmbucket.training.learner import Learner
from lmbucket.training.monitor import Monitor
from lmbucket.training.progress import Progress
from lmbucket.training.schedule import Schedule
from lmbucket.training.settings import RunSettings
from lmbucket.training.signals import deferred_signals
from lmbucket.training.team import Team

log = logging.getLogger(__name__)


class Loop:
    """The checkpoint is the truth: the model and the metrics are written from it, after it."""

    def __init__(self, settings: RunSettings, job: Job, team: Team, identity: dict[str, Any]):
        self._settings, self._job, self._team, self._identity = settings, job, team, identity
        self._checkpoints = Checkpoints(settings.folder, settings.keep_checkpoints)
        self._schedule = Schedule(settings, job.stream)
        self.learner = Learner(job.task, settings, team)
        self.progress = Progress()
        self.best_weights: Arrays = {}
        self._saved_at = time.monotonic()

    def restore(self, header: Header, arrays: Arrays) -> None:
        state = regroup(arrays)
        self._job.stream.load_state_dict(header.data_state)
        self.learner.set_state(state)
        self.progress = header.progress
        self.best_weights = state["weights"] if self._is_best else state.get("best", {})
        if self._team.leads:
            log.info("resuming from step %d", self.progress.step)
            save_model(self._settings.folder, self._job.model, self.best_weights)

    @property
    def _is_best(self) -> bool:
        """Until something has been validated, the latest weights count as the best."""
        return not self.progress.best or self.progress.best_step == self.progress.step

    @property
    def paused(self) -> bool:
        """Whether the run stands at a step that an unbroken run would not validate."""
        stream = self._job.stream
        in_mid_epoch = stream.position != stream.epoch_start(stream.epoch_of(stream.position))
        return in_mid_epoch and self.progress.step != self._schedule.horizon

    @property
    def stopped_early(self) -> bool:
        patience = self._settings.patience
        return patience is not None and self.progress.stale_epochs >= patience

    def run(self) -> None:
        with ExitStack() as stack:
            monitor = None
            if self._team.leads:
                monitor = Monitor(self._settings.folder, self.progress, self._schedule.stop)
                stack.enter_context(monitor.open(self._settings.tensorboard))
            signals = stack.enter_context(deferred_signals())
            batches = stack.enter_context(closing(prefetch(self._job.stream)))
            while self.progress.step < self._schedule.stop and not self.stopped_early:
                self._advance(batches, signals, monitor)
            if monitor:
                monitor.write_metrics()

    def _advance(
        self, batches: Iterator[Batch], signals: list[int], monitor: Monitor | None
    ) -> None:
        settings, stream, progress = self._settings, self._job.stream, self.progress
        began = time.monotonic()
        epoch = stream.epoch_of(stream.position)
        left = stream.epoch_start(epoch + 1) - stream.position
        taken = list(islice(batches, min(left, settings.accumulate)))
        rate = self._schedule.rate(progress.step, progress.plateaus)
        # Workers save and stop together, so what one of them sees is put to all.
        votes = {
            "due": began - self._saved_at > 60 * settings.checkpoint_minutes,
            "interrupt": signal.SIGINT in signals,
            "terminate": signal.SIGTERM in signals,
        }
        result = self.learner.step(taken, progress.step + 1, rate, votes)
        tokens = sum(map(self._job.task.tokens, taken))
        sources = [batch.source for batch in taken]
        progress.count_step(sources, tokens, time.monotonic() - began, result.losses)

        ends_epoch, ends_run = len(taken) == left, progress.step == self._schedule.stop
        if progress.step % settings.log_every == 0 or ends_run:
            progress.record_steps(epoch, rate, result.norm)
        if monitor:
            monitor.stepped(epoch, result.losses)
        if ends_epoch:
            valid = self.learner.measure(self._job.valid)
            is_best = progress.record_epoch(epoch, valid)
            if monitor:
                monitor.ended_epoch(epoch, valid, is_best)
        elif progress.step == self._schedule.horizon:
            progress.beats_best(self.learner.measure(self._job.valid))
        every = settings.checkpoint_every
        on_count = every is not None and progress.step % every == 0
        if ends_epoch or ends_run or on_count or any(result.votes.values()):
            self._save(monitor)
        if (result.votes["interrupt"] or result.votes["terminate"]) and not ends_run:
            raise Interrupted(
                f"stopped and saved at step {progress.step}; the same command resumes the run",
                signal.SIGINT if result.votes["interrupt"] else signal.SIGTERM,
            )

    def _save(self, monitor: Monitor | None) -> None:
        state: dict[str, Arrays] = {**self.learner.get_state()}
        if self._is_best:
            self.best_weights = state["weights"]
        else:
            state["best"] = self.best_weights

        def write() -> None:
            header = Header(self._identity, self._job.stream.state_dict(), self.progress)
            self._checkpoints.save(header, flatten(state))
            if self._is_best:
                save_model(self._settings.folder, self._job.model, self.best_weights)
            if monitor:
                monitor.write_metrics()

        self._team.from_leader(write, None)
        self._saved_at = time.monotonic()
