"""Everything that a run trains and measures."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch, Stream
from lmbucket.devices import is_host
from lmbucket.errors import log
from lmbucket.kernels.native import variant
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.folder import Model, save_model
from lmbucket.models.task import Task
from lmbucket.models.weights import Arrays, get_weights, set_weights
from lmbucket.reports.progress import Metrics, mean_loss
from lmbucket.threads import thread_count
from lmbucket.training.dropout import make_dropout_repeatable
from lmbucket.training.identity import Identity, fingerprints, stated_rules
from lmbucket.training.learner import Learner
from lmbucket.training.loop import Loop, Observer, Turn, stream_turns
from lmbucket.training.optimizer import LearningRateSchedule, Optimizer, RunOptimizer
from lmbucket.training.settings import RunSettings

Result = dict[str, Any]


@dataclass(frozen=True)
class Job(Observer):
    """What a run trains: its task, model and data, and how it is validated and published.

    The methods suit streams and a model of ours. `BucketingModule.fit` overrides them for a user's
    iterators, block and optimizer.
    """

    task: Task
    model: Model
    stream: Stream[Batch]
    valid: Mapping[str, Stream[Batch]] = field(default_factory=dict)
    test: Mapping[str, Stream[Batch]] = field(default_factory=dict)
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # for the report
    samples: Callable[[], list[str]] = list  # for the report, from the best weights
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the result
    objective: Mapping[str, Any] = field(default_factory=dict)  # settings of the loss itself
    first_weights: int = 0  # a checksum, if the run begins from a trained model
    rate_factor: float = 1.0  # on the default learning rate

    runs_ahead = True  # whether a device's results may be read a step late

    def identity(self) -> Identity:
        """Returns what a resumed run must share with this one.

        Sizes count through the network, and settings for text and batches through the data.
        """
        return {
            "first weights": self.first_weights,
            "architecture": self.model.block.kind,
            "network": self.model.block.config,
            "text rules": stated_rules(self.model.tokenizer.rules),
            "training data": self.stream.fingerprint,
            "validation data": fingerprints(self.valid),
            **self.objective,
        }

    def optimizer(self, settings: RunSettings, contexts: list[mx.Context]) -> Optimizer:
        if not all(map(is_host, contexts)):
            self.task.block.apply(make_dropout_repeatable)
        return RunOptimizer(self.task.block, settings)

    def schedule(self, settings: RunSettings) -> LearningRateSchedule:
        return LearningRateSchedule.of(settings, self.stream)

    def steps(self, loop: Loop) -> int | None:
        """Returns the number of steps in the run, or None if that is not known."""
        return loop.schedule.stop

    def begin(self, settings: RunSettings, loop: Loop) -> Result:
        """Logs the run's kernels and precision, and returns them as facts for its result."""
        ctx = loop.learner.group.contexts[0]
        kernels = variant() if runs_kernels(ctx, settings.kernels) else "stock"
        facts = {"kernels": kernels, "precision": "float32", **self.facts}
        if kernels != "stock" and self.task.uses_operators(ctx):
            kernels += " for the output layer and the update"
        log.info(
            "kernels: %s; precision: %s; threads: %d", kernels, facts["precision"], thread_count()
        )
        return facts

    def turns(self, accumulate: int) -> Generator[Turn, None, None]:
        return stream_turns(self.stream, accumulate)

    def validate(self, learner: Learner) -> Metrics:
        return learner.measure(self.valid)

    def publish(self, folder: Path, weights: Arrays) -> None:
        save_model(folder, self.model, weights)

    def conclude(self, loop: Loop, best_weights: Arrays) -> tuple[Result, Arrays]:
        """Puts the best weights in the block, and returns the run's result and those weights."""
        progress = loop.progress
        stream = self.stream
        valid, step = progress.best, progress.best_step
        in_mid_epoch = stream.position != stream.epoch_start(stream.epoch_of(stream.position))
        if in_mid_epoch and progress.step != loop.schedule.horizon:
            # Kept out of the checkpoint, so that a pause leaves no mark on the rest of the run.
            latest = loop.validate()
            if not valid or mean_loss(latest) < mean_loss(valid):
                valid, step = latest, progress.step
        if step == progress.best_step:
            set_weights(self.model.block, best_weights, "the best weights")
        result = progress.summary(stream.epoch_of(stream.position))
        result |= {"best_step": step, "stopped_early": loop.stopped_early, "valid": valid}
        result["test"] = loop.learner.measure(self.test)
        return result, get_weights(self.model.block)

    def tables(self) -> dict[str, Mapping[str, Any]]:
        """Returns further tables for the report, by their titles."""
        return {}
