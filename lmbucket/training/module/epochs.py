"""The data of a fit, a step's batches at a time, and its place in them."""

from collections.abc import Generator, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked, consume

from lmbucket.backend import NDArray
from lmbucket.batching.state import State
from lmbucket.devices import is_host
from lmbucket.training.module.batches import (
    Part,
    Splitter,
    epoch_batches,
    is_endless,
    require_one_label,
    tasks_of,
)
from lmbucket.training.module.places import Replay, has_state
from lmbucket.training.module.task import ServedBatch


def whole_epochs(data: Any, limit: int | None) -> Iterator[tuple[Any, str, Any]]:
    """Each batch of each task once, whatever the sampler, with the task and its iterator."""
    for task, iterator in tasks_of(data).items():
        # A sampler may be in the middle of this task, so it is put back where it was.
        place = iterator.state_dict() if task and has_state(iterator) else None
        iterator.reset()
        for batch in epoch_batches(iterator, limit):
            if task:
                batch.task = task
            yield batch, task, iterator
        if place is not None:
            iterator.load_state_dict(place)


def _copies(arrays: Sequence[NDArray]) -> list[NDArray]:
    copies = [array.copy() for array in arrays]
    for array in copies:
        if is_host(array.context):  # its source may be NumPy's memory, which waits for nobody
            array.wait_to_read()
    return copies


class Served(NamedTuple):
    number: int  # in its epoch, from 0
    task: str
    batch: Any  # as the iterator gave it
    parts: list[Part]

    def for_the_loop(self) -> ServedBatch:
        return ServedBatch({}, np.empty(0), 0, self.task, self.parts)


class Epochs:
    """`limit` is the most batches in one. Only a run that `is_kept` can go back to a place."""

    def __init__(
        self, train: Any, held_out: Any, limit: int | None, split: Splitter, is_kept: bool
    ) -> None:
        self.train, self.held_out, self.limit, self._split = train, held_out, limit, split
        self.tasks = tasks_of(train)
        self.held_out_tasks = {} if held_out is None else tasks_of(held_out)
        self.held_out_limit = limit if is_endless(held_out) else None
        self.served = 0  # in this epoch
        self._ran_out = False  # an iterator that has, may already stand in its next epoch
        self._replay = Replay() if is_kept and not has_state(train) else None

    def rest_of_epoch(self, accumulate: int) -> Generator[list[Served], None, None]:
        if not self._ran_out:
            batches = epoch_batches(self.train, self.limit, self.served)
            for group in chunked((self._serve(b, accumulate > 1) for b in batches), accumulate):
                self._ran_out = len(group) < accumulate
                yield group
        self.train.reset()
        self.served, self._ran_out = 0, False

    def _serve(self, batch: Any, waits_for_others: bool) -> Served:
        require_one_label(batch)
        if waits_for_others:  # an iterator may fill the same arrays again for its next batch
            batch = copy(batch)
            batch.data, batch.label = _copies(batch.data), _copies(batch.label)
        task = "" if "" in self.tasks else getattr(batch, "task", "")
        self.served += 1
        if self._replay:
            self._replay.add(batch)
        return Served(self.served - 1, task, batch, self._split(batch, task, self.tasks[task]))

    def _iterators(self) -> dict[str, Any]:
        held_out = {f"held out {task}": data for task, data in self.held_out_tasks.items()}
        iterators = {"training": self.train, **held_out}
        return {name: data for name, data in iterators.items() if has_state(data)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "served": self.served,
            "ran out": self._ran_out,
            "iterators": {name: data.state_dict() for name, data in self._iterators().items()},
            "checksum": self._replay and self._replay.checksum,
        }

    def load_state_dict(self, state: State, epochs: int) -> None:
        """`epochs` had ended when it was saved."""
        self.served, self._ran_out = state["served"], state.get("ran out", False)
        self._read_again(epochs)
        if self._replay:
            self._replay.require(state["checksum"])
        for name, iterator in self._iterators().items():
            iterator.load_state_dict(state["iterators"][name])

    def _read_again(self, epochs: int) -> None:
        """Bring the iterators that have no state of their own to where they were."""
        replay = self._replay
        reads_held_out = replay or not all(map(has_state, self.held_out_tasks.values()))
        for _ in range(epochs):
            if replay:
                consume(map(replay.add, epoch_batches(self.train, self.limit)))
                self.train.reset()
            # It may shuffle with the same generator, or be the same iterator.
            if self.held_out_tasks and reads_held_out:
                consume(whole_epochs(self.held_out, self.held_out_limit))
        if replay and self.served:
            consume(map(replay.add, epoch_batches(self.train, self.served)))
