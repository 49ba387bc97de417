"""A task, its optimizer and its group: one step at a time, or one pass of measuring."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch, Stream
from lmbucket.devices import concat_scalars, on_host
from lmbucket.errors import LmbucketError
from lmbucket.models.task import Task
from lmbucket.models.weights import get_weights, set_weights
from lmbucket.training.optimizer import Optimizer, as_float
from lmbucket.training.parallel.group import WorkerGroup

_NORM = "norm"


@dataclass
class StepResult:
    """`Learner.read` fills in `losses` and `norm`. Until then, a device may be at work on them."""

    number: int
    terms: dict[str, float]  # by "source/loss": the count
    parts: list[tuple[str, Any]]  # each shard's sum for each of those, and the norm
    votes: dict[str, float]
    losses: dict[str, tuple[float, float]] = field(default_factory=dict)  # the sum and the count
    norm: float = 0.0

    def __post_init__(self) -> None:
        # At once, so that it does not queue behind the next step's work.
        pending = [value for _, value in self.parts if isinstance(value, mx.nd.NDArray)]
        self.pending = concat_scalars(pending) if pending else None


def _added(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals[name] + value if name in totals else value
    return totals


class Learner:
    def __init__(self, task: Task, optimizer: Optimizer, group: WorkerGroup, seed: int) -> None:
        self.task = task
        self.group = group
        self._optimizer = optimizer
        self._seed = seed
        self._rows: dict[str, int] = {}  # in each source's whole batches

    def step(
        self,
        batches: Sequence[Batch],
        number: int,
        rate: float,
        votes: Mapping[str, float] | None = None,
    ) -> StepResult:
        """Takes step `number`, counted from 1. `votes` come back summed over the workers."""
        task, group = self.task, self.group
        counts = [task.counts(batch) for batch in batches]
        scales = {name: 1 / (count or 1) for name, count in _added(counts).items()}
        pending = []
        for turn, batch in enumerate(batches):
            self._rows[batch.source] = len(batch.index)
            for place, ctx, shard in group.shards(batch):
                seed = task.begin_shard(self._seed, number, turn * group.size + place, ctx)
                pending.append((turn, task.accumulate(shard, ctx, scales, seed)))
        group.sum_gradients(self._optimizer.parameters)

        parts = [
            (f"{batches[turn].source}/{name}", sums.get(name, 0))
            for turn, sums in pending
            for name in counts[turn]
        ]
        terms = _added(
            {f"{batch.source}/{name}": count for name, count in batch_counts.items()}
            for batch, batch_counts in zip(batches, counts, strict=True)
        )
        votes = dict(votes or {})
        if group.workers > 1 or not any(isinstance(value, mx.nd.NDArray) for _, value in parts):
            totals = group.sum(_added({name: as_float(value)} for name, value in parts) | votes)
            self._require_sane(number, totals, terms)
            parts = [(name, totals[name]) for name in terms]
            votes = {name: totals[name] for name in votes}
        touched = task.take_touched_rows()  # by this worker alone
        norm = self._optimizer.step(number, rate, touched if group.workers == 1 else {})
        return StepResult(number, terms, [*parts, (_NORM, norm)], votes)

    def read(self, results: Sequence[StepResult]) -> None:
        """Fills in the results, with one wait for them all. Raises if training has diverged."""
        pending = [result.pending for result in results if result.pending is not None]
        fetched = iter(concat_scalars(pending).asnumpy().tolist() if pending else ())
        for result in results:
            totals = _added(
                {name: next(fetched) if isinstance(value, mx.nd.NDArray) else value}
                for name, value in result.parts
            )
            self._require_sane(result.number, totals, result.terms)
            result.losses = {
                name: (totals[name], float(count)) for name, count in result.terms.items()
            }
            result.norm = totals[_NORM]
            if not np.isfinite(result.norm):
                raise self._diverged(
                    f"the gradient's norm at step {result.number} is {result.norm}"
                )

    def _require_sane(
        self, number: int, totals: Mapping[str, float], terms: Mapping[str, float]
    ) -> None:
        for name, count in terms.items():
            if not totals[name] <= self.task.diverged_loss * count:
                raise self._diverged(
                    f"the loss at step {number} is {totals[name] / (count or 1):.4g}"
                )

    def _diverged(self, what: str) -> LmbucketError:
        return LmbucketError(f"training diverged: {what}. {self._optimizer.remedy}")

    def measure(self, streams: Mapping[str, Stream[Batch]]) -> dict[str, dict[str, float]]:
        results = {}
        for source, stream in streams.items():
            sums = _added(
                self.task.measure(shard, ctx)
                for batch in stream.epoch()
                for _, ctx, shard in self.group.shards(replace(batch, source=source))
            )
            metrics = self.task.metrics(source, self.group.sum(sums))
            if not metrics["loss"] <= self.task.diverged_loss:
                raise self._diverged(f"the held-out loss is {metrics['loss']:.4g}")
            results[source] = {name: np.asarray(value).item() for name, value in metrics.items()}
        return results

    def get_state(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns all that the next step depends on, in a form that suits a group of any size."""
        carried, group = self.task.carried_state(), self.group
        whole: dict[str, np.ndarray] = {}
        for source, rows in self._rows.items():
            for place, ctx in group.places():
                for number, part in enumerate(carried.get(f"{source}/{ctx}", ())):
                    name = f"{source}/{number}"
                    whole.setdefault(name, np.zeros((rows, *part.shape[1:]), np.float32))
                    shard_rows = whole[name][place :: group.size]
                    shard_rows[:] = on_host(part)[: len(shard_rows)]
        weights = get_weights(self.task.block)
        for name, array in weights.items():
            if name in self._optimizer.parameters and not np.isfinite(array).all():
                raise self._diverged(f"the last step left {name} with values that are not finite")
        return {
            "weights": weights,
            "optimizer": self._optimizer.get_state(),
            "carried": {name: state.astype(np.float32) for name, state in group.sum(whole).items()},
            **self.task.get_state(),
        }

    def set_state(self, state: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        set_weights(self.task.block, state["weights"], "the checkpoint")
        self._optimizer.set_state(state.get("optimizer", {}))
        self.task.set_state(state)
        by_source: dict[str, dict[str, np.ndarray]] = {}
        for name, array in state.get("carried", {}).items():
            source, _, number = name.rpartition("/")
            by_source.setdefault(source, {})[number] = array
        for source, arrays in by_source.items():
            self._rows[source] = len(arrays["0"])
            for _, ctx, shard in self.group.shards(Batch(arrays, np.arange(len(arrays["0"])), 0)):
                parts = [shard[str(number)] for number in range(len(arrays))]
                self.task.carried_state()[f"{source}/{ctx}"] = parts
