"""Keeps a loop's run in its folder, so that it can be resumed, and shows how it goes."""

import signal
import time
from contextlib import ExitStack, closing

import numpy as np

from lmbucket.errors import Interrupted, log
from lmbucket.models.weights import Arrays
from lmbucket.reports.monitor import Monitor
from lmbucket.training.identity import Identity, require_same
from lmbucket.training.job import Job
from lmbucket.training.learner import StepResult
from lmbucket.training.loop import Loop, Observer, Turn
from lmbucket.training.settings import RunSettings
from lmbucket.training.signals import deferred_signals
from lmbucket.training.state import run_folder
from lmbucket.training.state.run_folder import Checkpoints, Header, RunRecord


class Keeper(Observer):
    """Checkpoints a loop as it runs, and resumes it.

    The checkpoint is the truth: the model and the metrics are written from it, after it.
    """

    def __init__(self, settings: RunSettings, job: Job, loop: Loop, identity: Identity) -> None:
        self._settings = settings
        self._job = job
        self._identity = identity
        self.loop = loop
        self._group = loop.learner.group
        self._checkpoints = Checkpoints(settings.folder, settings.keep_checkpoints)
        self.best_weights: Arrays = {}
        self._monitor: Monitor | None = None

    def resume(self) -> None:
        """Loads the newest whole checkpoint, if any. A refusal comes before any writing."""
        folder = self._settings.folder
        leaders_arrays: dict[str, np.ndarray] = {}

        def read() -> Header | None:
            checkpoint = self._checkpoints.newest()
            if checkpoint is None:
                return None
            header, arrays = checkpoint
            require_same(header.identity, self._identity, self.loop.schedule, folder)
            leaders_arrays.update(arrays)
            return header

        def write() -> None:
            run_folder.write_record(folder, RunRecord(self._settings.as_json(), self._identity))
            if header is not None:
                log.info("resuming from step %d", header.progress.step)
                self._job.publish(self._settings.folder, self.best_weights)

        header = self._group.from_leader(read, Header | None)
        if header is not None:
            state = run_folder.regroup(self._group.arrays_from_leader(leaders_arrays))
            self._job.stream.load_state_dict(header.data_state)
            self.loop.learner.set_state(state)
            self.loop.progress = header.progress
            self.best_weights = state["weights"] if self._is_best else state.get("best", {})
        self._group.from_leader(write, None)

    @property
    def _is_best(self) -> bool:
        """Until something has been validated, the latest weights count as the best."""
        progress = self.loop.progress
        return not progress.best or progress.best_step == progress.step

    def run(self) -> None:
        steps = self._job.steps(self.loop)
        with ExitStack() as stack:
            if self._group.leads:
                self._monitor = Monitor(self._settings.folder, self.loop.progress, steps)
                stack.enter_context(self._monitor.open(self._settings.tensorboard))
            self._signals = stack.enter_context(deferred_signals())
            self._saved_at = time.monotonic()
            turns = stack.enter_context(closing(self._job.turns(self._settings.accumulate)))
            self.loop.run(turns, self)
            if self._monitor:
                self._monitor.write_metrics()

    def votes(self) -> dict[str, float]:
        """Returns this worker's reasons to save or stop. Workers do either together."""
        return {
            "due": time.monotonic() - self._saved_at > 60 * self._settings.checkpoint_minutes,
            "interrupt": signal.SIGINT in self._signals,
            "terminate": signal.SIGTERM in self._signals,
        }

    def after(self, turn: Turn, result: StepResult | None) -> None:
        self._job.after(turn, result)
        step = self.loop.progress.step
        every = self._settings.checkpoint_every
        votes = {name for name, count in result.votes.items() if count} if result else set()
        if self._monitor and result and self.loop.latest:
            self._monitor.stepped(turn.epoch, self.loop.latest.losses)
        if self._monitor and turn.ends_epoch:
            self._monitor.ended_epoch(turn.epoch)
        ends_run = step == self.loop.schedule.stop
        is_due = result and every and step % every == 0
        if turn.ends_epoch or ends_run or votes or is_due:
            self._save()
        if votes - {"due"} and not ends_run:
            raise Interrupted(
                f"stopped and saved at step {step}; the same command resumes the run",
                signal.SIGINT if "interrupt" in votes else signal.SIGTERM,
            )

    def _save(self) -> None:
        self.loop.settle()
        state: dict[str, Arrays] = {**self.loop.learner.get_state()}
        if self._is_best:
            self.best_weights = state["weights"]
        else:
            state["best"] = self.best_weights

        def write() -> None:
            header = Header(self._identity, self._job.stream.state_dict(), self.loop.progress)
            self._checkpoints.save(header, run_folder.flatten(state))
            if self._is_best:
                self._job.publish(self._settings.folder, self.best_weights)
            if self._monitor:
                self._monitor.write_metrics()

        self._group.from_leader(write, None)
        self._saved_at = time.monotonic()
