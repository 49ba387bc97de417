"""A user's block with its losses, as the training loop needs it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.batching.stream import Batch
from lmbucket.devices import gathered, total
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.task import Task
from lmbucket.models.weights import Arrays
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.agreement import Purpose
from lmbucket.training.module.batches import Part
from lmbucket.training.module.bucketed_block import BucketedBlock, clear_block_failures
from lmbucket.training.module.losses import LabelLoss, softmax_losses
from lmbucket.training.module.passes import BlockPass, zero_gradient
from lmbucket.training.module.windows import CarriedStates
from lmbucket.training.optimizer import as_float

LOSS = "label"
_CHECKED_AGAIN_AT = (16, 1024)  # steps. A weight that starts at zero hides all that comes before it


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
        self.carried = CarriedStates()
        self.task_metrics: Mapping[str, Any] = {}
        # By task, for a loss that is not the softmax's: that one's (sum, count) for each batch.
        self.nlls: dict[str, list[tuple[Any, int]]] = {}
        self.accumulates = False
        self.made_to_add: set[mx.gluon.Parameter] = set()  # whose grad_req was "write"
        self.tracks_rows = False  # only while nothing else writes to the gradients
        self._touched: dict[str, np.ndarray] = {}
        self._seeded: int | None = None

    def tokens(self, batch: Any) -> int:
        return sum(int(part.real.sum()) for part in batch.parts)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {LOSS: self.tokens(batch)}

    def begin_shard(self, seed: int, step: int, shard: int, ctx: mx.Context) -> int:
        if not shard:
            self._clear_gradients()
            if step in _CHECKED_AGAIN_AT:
                self.bucketed.forget_checks()
        return dropout_seed(seed, step, shard)

    def _clear_gradients(self) -> None:
        for name, parameter in self.bucketed.parameters.items():
            if self.accumulates and parameter.grad_req == "write":
                if parameter._grad_stype != "default":
                    raise LmbucketError(
                        f"MXNet cannot add up the sparse gradients of {name}; leave out "
                        "accumulate, or sparse_grad"
                    )
                parameter.grad_req = "add"
                self.made_to_add.add(parameter)
            if parameter.grad_req == "add":
                zero_gradient(parameter)
            if parameter.grad_req != "null":
                for array in parameter._data or ():
                    if array._fresh_grad:  # a callback's backward pass wrote to rows of its own
                        self._touched.pop(name, None)
                    array._fresh_grad = False

    def stop_accumulating(self) -> None:
        for parameter in self.made_to_add:
            if parameter.grad_req == "add":
                parameter.grad_req = "write"
        self.made_to_add.clear()

    def reseed(self, seed: int) -> None:
        """On all contexts, once a batch: late weights and then dropout draw from one stream."""
        if seed != self._seeded:
            mx.random.seed(seed)
        self._seeded = seed

    def accumulate(
        self, batch: Any, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> dict[str, float]:
        return {LOSS: self.total(batch.parts, scales[LOSS], seed)}

    def total(self, parts: Sequence[Part], scale: float = 0.0, seed: int | None = None) -> Any:
        """The summed loss. With a `seed` it trains, and a sum on devices stays there."""
        task, sums = parts[0].bucket.task, []
        loss = self.losses[task]
        shows_outputs = task in self.task_metrics or not loss.is_softmax
        purpose = Purpose(seed is not None, loss, shows_outputs)
        for number, part in enumerate(parts):
            part = self.carried.continued(part)
            with clear_block_failures(part):
                run = self._start(part, purpose, None if seed is None else (seed, number))
                run.old_rows = self._touched
                onlooker = partial(self._see_outputs, task) if shows_outputs else None
                sums.append(total(run.losses(loss, scale, onlooker)))
            self.carried.keep(part, run.states)
            self._touched = run.touched_rows() if self.tracks_rows else {}
        if pending := [value for value in sums if isinstance(value, mx.nd.NDArray)]:
            whole = gathered(pending).sum() + sum(v for v in sums if isinstance(v, float))
            return float(whole.asscalar()) if seed is None else whole
        return sum(sums)

    def _start(self, part: Part, purpose: Purpose, place: tuple[int, int] | None) -> BlockPass:
        """In training, `place` is the batch's seed and the part's number."""
        if place is None:
            return self.bucketed.route(part, purpose).start(part, Mode())
        seed, number = place
        if any(parameter._deferred_init for parameter in self.bucketed.parameters.values()):
            self.reseed(seed)
        route, part_seed = self.bucketed.route(part, purpose), seed + 1_000_003 * number
        if route.samples:  # a first-run check may have drawn from the generator
            mx.random.seed(part_seed % 2**31)
        elif route.draws:
            self.reseed(seed)
        return route.start(part, Mode(part_seed, has_gradients=True))

    def _see_outputs(self, task: str, labels: np.ndarray, outputs: NDArray) -> None:
        loss = self.losses[task]
        if not loss.is_softmax and loss.reads_logits(outputs.shape[1]):
            nll = total(softmax_losses(outputs, labels))
            self.nlls.setdefault(task, []).append((nll, len(labels)))
        if (metric := self.task_metrics.get(task)) is not None:
            metric.update([to_ndarray(labels)], [outputs.softmax() if loss.is_softmax else outputs])

    def nll_sums(self) -> dict[str, tuple[float, int]]:
        """By task, for the losses that are not the softmax's. This waits for a device."""
        for task, batches in self.nlls.items():
            nll = sum(as_float(value) for value, _ in batches)
            self.nlls[task] = [(nll, sum(count for _, count in batches))]
        return {task: batches[0] for task, batches in self.nlls.items()}

    def take_touched_rows(self) -> dict[str, np.ndarray]:
        return self._touched

    def get_state(self) -> dict[str, dict[str, np.ndarray]]:
        statistics = {name: array.asnumpy() for name, array in self._further_statistics().items()}
        return {"windows": self.carried.get_state(), "statistics": statistics}

    def set_state(self, state: Mapping[str, Arrays]) -> None:
        self.carried.set_state(state.get("windows", {}))
        arrays = self._further_statistics()
        for name, values in state.get("statistics", {}).items():
            arrays[name][:] = values

    def _further_statistics(self) -> dict[str, NDArray]:
        """Each context has running statistics of its own, and the weights hold only the first's."""
        return {
            f"{name}:{number}": array
            for name, parameter in self.bucketed.parameters.items()
            if not parameter._differentiable
            for number, array in enumerate(as_classic(parameter._data or [])[1:], 1)
        }

    def results(self, sums: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
        """From each task's summed loss and count: the totals, and under "tasks" each one's own."""
        tasks, nlls = {}, self.nll_sums()
        for task, (loss, count) in sums.items():
            metric = self.task_metrics.get(task)
            values = {n: float(v) for n, v in metric.get_global_name_value()} if metric else {}
            nll, seen = nlls.get(task, (None, 0))
            tasks[task] = values | self.losses[task].totals(
                loss, count, nll if seen == count else None
            )
        if "" in tasks:
            return tasks[""]
        loss = sum(loss for loss, _ in sums.values())
        count = sum(count for _, count in sums.values())
        whole = LabelLoss(None).totals(loss, count)
        if not all(self.losses[task].is_softmax for task in tasks):
            whole = {"tokens": whole["tokens"]}
        return whole | {"loss": loss / count, "tasks": tasks}


def dropout_seed(seed: int, step: int, batch: int = 0) -> int:
    """For one of the batches of a step, which is counted from 1."""
    return keyed_seed(seed, "dropout", batch, step - 1)


def require_tasks(named: Any, tasks: Sequence[str]) -> None:
    """A misspelt task's loss or metric would be ignored."""
    for name in named if isinstance(named, Mapping) and "" not in tasks else ():
        if name not in tasks:
            raise unknown_choice("task", name, tasks)
