"""A stream over named streams: several corpora or tasks in one training run."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmbucket.batching.mixing import task_orders
from lmbucket.batching.mixing.task_orders import Draws, Rounds, TaskOrder, tempered
from lmbucket.batching.stream import Batch, Stream
from lmbucket.errors import LmbucketError, refuse_settings, require_choice, require_integers

_WEIGHTS = ("weight", "second_weight")
# The settings that each sampler makes no use of, those of the corpora's or tasks' tables included.
UNUSED_BY = {
    "eval": ("steps_per_epoch", "epoch_task", "temperature", *_WEIGHTS),
    "round_robin": ("temperature", *_WEIGHTS),
    "randomized": ("epoch_task", "second_weight"),
    "alternating": ("epoch_task",),
}


@dataclass(frozen=True, kw_only=True)
class MixOptions:
    sampler: str = "randomized"
    """How corpora or tasks take turns: eval, round_robin, randomized or alternating."""
    temperature: float | None = None
    """Draw in proportion to weight ** (1 / temperature); a task's size is its default weight."""
    steps_per_epoch: int | None = None
    """Batches in an epoch of the mix (default: as many as the tasks hold together)."""
    epoch_task: str | None = None
    """With round_robin, the task whose end is the end of the epoch (default: the shortest)."""

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, UNUSED_BY)
        if self.temperature is not None:
            task_orders.require_temperature(self.temperature)
        require_integers(self, "steps_per_epoch")
        if self.sampler == "round_robin" and None not in (self.steps_per_epoch, self.epoch_task):
            raise LmbucketError("steps_per_epoch and epoch_task both end the epoch; give only one")

    def refuse_unused(self, tables: Mapping[str, Any]) -> None:
        unused = UNUSED_BY[self.sampler]
        refuse_settings(self, unused, f"the {self.sampler} sampler would make no use of it")
        for key, weights in zip(_WEIGHTS, table_weights(tables), strict=True):
            if weights and key in unused:
                raise LmbucketError(
                    f"the {self.sampler} sampler makes no use of the {key} of {min(weights)!r}; "
                    "leave it out, or choose another sampler"
                )


class Mix(Stream[Batch]):
    """Batches of several streams, each marked with its source."""

    shares: dict[str, float]  # of the batches that each stream is expected to supply

    def __init__(self, streams: Mapping[str, Stream[Batch]], settings: dict[str, Any]) -> None:
        self.streams = dict(streams)
        self._settings = settings

    @abstractmethod
    def locate(self, position: int) -> tuple[str, int]:
        """Returns the name of the stream that supplies a position, and the position in it."""

    @abstractmethod
    def epoch_start(self, epoch: int) -> int: ...

    def epoch_of(self, position: int) -> int:
        # Epochs are about as long as the first, so the answer is seldom far from this guess.
        guess = position // len(self)
        reach = 1
        while True:
            low, high = max(guess - reach + 1, 0), guess + reach
            if self.epoch_start(low) <= position < self.epoch_start(high):
                return low + bisect_right(range(low + 1, high), position, key=self.epoch_start)
            reach *= 4

    def batch_at(self, position: int) -> Batch:
        name, stream_position = self.locate(position)
        return replace(self.streams[name].batch_at(stream_position), source=name)

    def __len__(self) -> int:
        return self.epoch_start(1)

    @property
    def fingerprint(self) -> dict[str, Any]:
        tasks = {name: stream.fingerprint for name, stream in self.streams.items()}
        return {**self._settings, "tasks": tasks}


class _Chain(Mix):
    """Each stream's whole epoch, one after the other."""

    def __init__(self, streams: Mapping[str, Stream[Batch]]) -> None:
        super().__init__(streams, {"sampler": "eval", "order": list(streams)})
        self.shares = task_orders.temperature_weights(
            {name: len(stream) for name, stream in streams.items()}
        )

    def epoch_start(self, epoch: int) -> int:
        return sum(stream.epoch_start(epoch) for stream in self.streams.values())

    def locate(self, position: int) -> tuple[str, int]:
        epoch = self.epoch_of(position)
        offset = position - self.epoch_start(epoch)
        for name, stream in self.streams.items():
            start, stop = stream.epoch_start(epoch), stream.epoch_start(epoch + 1)
            if start + offset < stop:
                return name, start + offset
            offset -= stop - start
        raise AssertionError("an epoch is the sum of its streams' epochs")


class _Interleaving(Mix):
    """Streams that take turns by an order. Each keeps its place from epoch to epoch."""

    def __init__(
        self, streams: Mapping[str, Stream[Batch]], order: TaskOrder, options: MixOptions
    ) -> None:
        task_orders.require_same_tasks(streams, order.shares)
        self._order = order
        self.shares = order.shares
        self._steps = options.steps_per_epoch
        epoch_task = None
        if options.sampler == "round_robin":
            epoch_task = options.epoch_task
        elif self._steps is None:
            self._steps = sum(len(stream) for name, stream in streams.items() if self.shares[name])
        if epoch_task is not None:
            require_choice("epoch_task", epoch_task, streams)
        self._pacers = list(streams.values()) if epoch_task is None else [streams[epoch_task]]
        settings = {
            "sampler": options.sampler,
            **order.fingerprint,
            "steps_per_epoch": self._steps,
            "epoch_task": epoch_task,
        }
        super().__init__(streams, settings)

    def epoch_start(self, epoch: int) -> int:
        if self._steps is not None:
            return epoch * self._steps
        return len(self.streams) * min(stream.epoch_start(epoch) for stream in self._pacers)

    def locate(self, position: int) -> tuple[str, int]:
        name = self._order.task_at(position)
        return name, self._order.taken(name, position)


def mix_streams(
    streams: Mapping[str, Stream[Batch]],
    options: MixOptions | None = None,
    weights: Mapping[str, float] | None = None,
    second_weights: Mapping[str, float] | None = None,
    *,
    seed: int = 0,
) -> Mix:
    """Mixes named streams into one. Without `weights`, a stream weighs its batches in an epoch."""
    options = options or MixOptions()
    for name in task_orders.task_names(streams):
        if not len(streams[name]):
            raise LmbucketError(f"task {name!r} has no batches; give it data or leave it out")
    if options.sampler == "eval":
        return _Chain(streams)
    if options.sampler == "round_robin":
        return _Interleaving(streams, Rounds(streams), options)
    sizes = {name: len(stream) for name, stream in streams.items()}
    first = tempered(sizes if weights is None else weights, options.temperature)
    if options.sampler == "randomized":
        return _Interleaving(streams, Draws(first, seed), options)
    if second_weights is None:
        raise LmbucketError(
            f"the alternating sampler needs a second weight for each of: {', '.join(streams)}"
        )
    second = tempered(second_weights, options.temperature, "the second weights")
    return _Interleaving(streams, task_orders.AlternatingDraws(first, second, seed), options)


def table_weights(tables: Mapping[str, Any]) -> list[dict[str, float] | None]:
    """Returns the `weights` and `second_weights` for `mix_streams`; None if no table has one."""
    weight_sets = []
    for key in _WEIGHTS:
        weights = {name: getattr(table, key) for name, table in tables.items()}
        given = {name: weight for name, weight in weights.items() if weight is not None}
        weight_sets.append(given or None)
    return weight_sets
