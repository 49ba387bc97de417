"""A user's block with its losses, as the training loop needs it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch
from lmbucket.devices import gathered, total
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.task import Task
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.batches import Part
from lmbucket.training.module.bucketed_block import BucketedBlock, Carried, keep_states
from lmbucket.training.module.losses import LabelLoss

LOSS = "label"


@dataclass(frozen=True)
class ServedBatch(Batch):
    """A DataIter's batch, already split over the module's contexts. `source` is its task."""

    parts: Sequence[Part] = ()


def by_task(given: Any, tasks: Sequence[str], what: str) -> dict[str, Any]:
    """One for all tasks, or a dict of them, in which a task that is left out gets None."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(tasks, given)
    if "" in tasks:
        raise LmbucketError(f"there is a {what} for each task, so give the data as {{task: iter}}")
    return {task: given.get(task) for task in tasks}


def new_metrics(given: Any, tasks: Sequence[str]) -> dict[str, Any]:
    """By task. A lone task has the very metric that was given."""
    metrics = {}
    for task, own in by_task(given, tasks, "metric").items():
        if own is not None:
            metrics[task] = mx.metric.create(deepcopy(own) if task else own)
            metrics[task].reset()
    return metrics


class ModuleTask(Task):
    diverged_loss = 1e38  # only what is not finite: a user's block may start anywhere

    def __init__(self, bucketed: BucketedBlock, losses: Mapping[str, LabelLoss]) -> None:
        self.block, self.bucketed, self.losses = bucketed.block, bucketed, losses
        self.carried: Carried = {}
        self.task_metrics: Mapping[str, Any] = {}
        self.tracks_rows = False  # only while nothing else writes to the gradients
        self._touched: dict[str, np.ndarray] = {}
        self._seeded: int | None = None

    def tokens(self, batch: Any) -> int:
        return sum(int(part.real.sum()) for part in batch.parts)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {LOSS: self.tokens(batch)}

    def begin_shard(self, seed: int, step: int, shard: int, ctx: mx.Context) -> int:
        return keyed_seed(seed, "dropout", index=step - 1)

    def reseed(self, seed: int) -> None:
        """On every context, and once a step: late weights and then dropout draw from one stream."""
        if seed != self._seeded:
            mx.random.seed(seed)
        self._seeded = seed

    def accumulate(
        self, batch: Any, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> dict[str, float]:
        return {LOSS: self.total(batch.parts, scales[LOSS], seed)}

    def total(self, parts: Sequence[Part], scale: float = 0.0, seed: int | None = None) -> Any:
        """The summed loss. With a `seed` it trains, and a sum on devices stays there."""
        task, found = parts[0].bucket.task, []
        for number, part in enumerate(parts):
            start, draws = self.bucketed.plan(part, self.carried, seed is not None)
            if seed is not None and draws:
                self.reseed(seed)
            own = start(None if seed is None else seed + 1_000_003 * number)
            own.old_rows = self._touched
            found.append(own.losses(self.losses[task], scale, self.task_metrics.get(task)))
            keep_states(self.carried, part, own.states)
            self._touched = own.touched_rows() if self.tracks_rows else {}
        sums = list(map(total, found))
        if pending := [own for own in sums if isinstance(own, mx.nd.NDArray)]:
            whole = gathered(pending).sum() + sum(own for own in sums if isinstance(own, float))
            return float(whole.asscalar()) if seed is None else whole
        return sum(sums)

    def take_touched_rows(self) -> dict[str, np.ndarray]:
        return self._touched

    def results(self, sums: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
        """From each task's summed loss and count: the totals, and under "tasks" each one's own."""
        tasks = {}
        for task, (loss, count) in sums.items():
            metric = self.task_metrics.get(task)
            values = {n: float(v) for n, v in metric.get_global_name_value()} if metric else {}
            tasks[task] = values | self.losses[task].totals(loss, count)
        if "" in tasks:
            return tasks[""]
        loss, count = (sum(each[at] for each in sums.values()) for at in (0, 1))
        whole = LabelLoss(None).totals(loss, count)
        if not all(self.losses[task].is_softmax for task in tasks):
            whole = {"tokens": whole["tokens"]}
        return whole | {"loss": loss / count, "tasks": tasks}


def require_tasks(named: Any, tasks: Sequence[str]) -> None:
    """A misspelt task's loss or metric would be ignored."""
    for name in named if isinstance(named, Mapping) and "" not in tasks else ():
        if name not in tasks:
            raise unknown_choice("task", name, tasks)
