"""A user's block with its losses, as the training loop needs it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.batching.stream import Batch
from lmbucket.devices import concat_scalars, total
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.task import Task
from lmbucket.models.weights import Arrays
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.agreement import Purpose
from lmbucket.training.module.batches import Part, real_labels
from lmbucket.training.module.bucketed_block import BucketedBlock
from lmbucket.training.module.failures import clear_block_failures
from lmbucket.training.module.losses import LabelLoss, softmax_losses
from lmbucket.training.module.parameters import any_deferred, zero_gradient
from lmbucket.training.module.passes import BlockPass
from lmbucket.training.module.windows import CarriedStates
from lmbucket.training.optimizer import as_float

LOSS = "label"
_CHECKED_AGAIN_AT = (16, 1024)  # steps. A weight that starts at zero hides all that comes before it


@dataclass(frozen=True)
class ServedBatch(Batch):
    """A DataIter's batch, already split over the module's contexts. `source` is its task."""

    parts: Sequence[Part] = ()


def by_task(given: Any, tasks: Sequence[str], what: str) -> dict[str, Any]:
    """Returns a value for each task, from one for all or from a dict, where None fills gaps."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(tasks, given)
    if "" in tasks:
        raise LmbucketError(f"there is a {what} for each task, so give the data as {{task: iter}}")
    return {task: given.get(task) for task in tasks}


def new_metrics(given: Any, tasks: Sequence[str]) -> dict[str, Any]:
    """Returns a reset metric for each task that has one. A lone task's is not a copy."""
    metrics = {}
    for task, metric in by_task(given, tasks, "metric").items():
        if metric is not None:
            metrics[task] = mx.metric.create(deepcopy(metric) if task else metric)
            metrics[task].reset()
    return metrics


class ModuleTask(Task):
    diverged_loss = 1e38  # only what is not finite: a user's block may start anywhere

    def __init__(self, bucketed: BucketedBlock, losses: Mapping[str, LabelLoss]) -> None:
        self.block = bucketed.block
        self.bucketed = bucketed
        self.losses = losses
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
        return real_labels(batch.parts)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {LOSS: self.tokens(batch)}

    def begin_shard(self, seed: int, step: int, shard: int, ctx: mx.Context) -> int:
        if not shard:
            self._clear_gradients()
            if step in _CHECKED_AGAIN_AT:
                self.bucketed.checked.forget()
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
                for gradient in parameter._grad or ():
                    zero_gradient(gradient)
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
        """Seeds all contexts, once a batch: deferred weights and dropout draw from one stream."""
        if seed != self._seeded:
            mx.random.seed(seed)
        self._seeded = seed

    def accumulate(
        self, batch: Any, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> dict[str, float]:
        return {LOSS: self.total(batch.parts, scales[LOSS], seed)}

    def total(self, parts: Sequence[Part], scale: float = 0.0, seed: int | None = None) -> Any:
        """Returns the summed loss. With a `seed` it trains, and a sum on devices stays there."""
        task = parts[0].bucket.task
        sums = []
        loss = self.losses[task]
        shows_outputs = task in self.task_metrics or not loss.is_softmax
        purpose = Purpose(seed is not None, loss, shows_outputs)
        for number, part in enumerate(map(self.carried.continued, parts)):
            with clear_block_failures(part):
                run = self._start(part, purpose, None if seed is None else (seed, number))
                run.old_rows = self._touched
                output_hook = partial(self._update_metrics, task) if shows_outputs else None
                sums.append(total(run.losses(loss, scale, output_hook)))
            self.carried.keep(part, run.states)
            self._touched = run.touched_rows() if self.tracks_rows else {}
        on_devices = [value for value in sums if isinstance(value, mx.nd.NDArray)]
        if not on_devices:
            return sum(sums)
        on_host = sum(value for value in sums if isinstance(value, float))
        summed = concat_scalars(on_devices).sum() + on_host
        return float(summed.asscalar()) if seed is None else summed

    def _start(self, part: Part, purpose: Purpose, place: tuple[int, int] | None) -> BlockPass:
        """Begins a part's pass. In training, `place` is the batch's seed and the part's number."""
        if place is None:
            return self.bucketed.route(part, purpose).start(part, Mode())
        seed, number = place
        if any_deferred(self.bucketed.parameters):
            self.reseed(seed)
        part_seed = seed + 1_000_003 * number
        route = self.bucketed.route(part, purpose, part_seed)
        if route.samples:  # a first-run check may have drawn from the generator
            mx.random.seed(part_seed % 2**31)
        elif route.may_use_rng:
            self.reseed(seed)
        return route.start(part, Mode(part_seed, has_gradients=True))

    def _update_metrics(self, task: str, labels: np.ndarray, outputs: NDArray) -> None:
        loss = self.losses[task]
        if not loss.is_softmax and loss.reads_logits(outputs.shape[1]):
            nll = total(softmax_losses(outputs, labels))
            self.nlls.setdefault(task, []).append((nll, len(labels)))
        metric = self.task_metrics.get(task)
        if metric is not None:
            metric.update([to_ndarray(labels)], [outputs.softmax() if loss.is_softmax else outputs])

    def nll_sums(self) -> dict[str, tuple[float, int]]:
        """Returns the softmax's summed loss and count for each task that trains on another loss.

        This waits for a device.
        """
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
        """Returns the further contexts' running statistics. The weights hold only the first's."""
        return {
            f"{name}:{number}": array
            for name, parameter in self.bucketed.parameters.items()
            if not parameter._differentiable
            for number, array in enumerate(as_classic(parameter._data or [])[1:], 1)
        }

    def results(self, sums: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
        """Returns a result from each task's summed loss and count.

        With several tasks it holds their totals, and each task's result under "tasks".
        """
        nlls = self.nll_sums()
        tasks = {}
        for task, (loss, count) in sums.items():
            metric = self.task_metrics.get(task)
            values = {}
            if metric is not None:
                values = {name: float(value) for name, value in metric.get_global_name_value()}
            nll, seen = nlls.get(task, (None, 0))
            tasks[task] = values | self.losses[task].totals(
                loss, count, nll if seen == count else None
            )
        if "" in tasks:
            return tasks[""]
        loss = sum(loss for loss, _ in sums.values())
        count = sum(count for _, count in sums.values())
        overall = LabelLoss(None).totals(loss, count)
        if not all(self.losses[task].is_softmax for task in tasks):
            overall = {"tokens": overall["tokens"]}
        return overall | {"loss": loss / count, "tasks": tasks}


def dropout_seed(seed: int, step: int, batch: int = 0) -> int:
    """Returns the seed for one of the batches of a step. Steps are counted from 1."""
    return keyed_seed(seed, "dropout", batch, step - 1)


def require_tasks(named: Any, tasks: Sequence[str]) -> None:
    """Raises if a dict of losses or metrics names an unknown task, which would be ignored."""
    if not isinstance(named, Mapping) or "" in tasks:
        return
    for name in named:
        if name not in tasks:
            raise unknown_choice("task", name, tasks)
