"""The data of a fit, a step's batches at a time, and its place in them."""

from collections.abc import Generator, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked, consume

from lmbucket.backend import NDArray
from lmbucket.batching.replay import Replay, has_state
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
from lmbucket.training.module.task import ServedBatch


def whole_epochs(data: Any, limit: int | None) -> Iterator[tuple[Any, str, Any]]:
    """Yields each batch of each task once, whatever the sampler, with its task and iterator."""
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


def _host_arrays(batch: Any) -> list[np.ndarray]:
    return [array.asnumpy() for array in (*batch.data, *(batch.label or ()))]


class Served(NamedTuple):
    number: int  # in its epoch, from 0
    task: str
    batch: Any  # as the iterator gave it
    parts: list[Part]

    def for_the_loop(self) -> ServedBatch:
        return ServedBatch({}, np.empty(0), 0, self.task, self.parts)


class Epochs:
    """Serves a fit's training batches, and saves and restores the place of all its iterators.

    `limit` is the most batches in an epoch. Only a run that `is_kept` in a folder can go back to a
    place.
    """

    def __init__(
        self, train: Any, held_out: Any, limit: int | None, split: Splitter, is_kept: bool
    ) -> None:
        self.train = train
        self.held_out = held_out
        self.limit = limit
        self._split = split
        self.tasks = tasks_of(train)
        self.held_out_tasks = {} if held_out is None else tasks_of(held_out)
        self.held_out_limit = limit if is_endless(held_out) else None
        self._ran_out = False  # an iterator that has, may already stand in its next epoch
        self._replays = is_kept and not has_state(train)
        self._replay = Replay(_host_arrays if self._replays else None)

    @property
    def served(self) -> int:
        """The number of batches served in this epoch."""
        return self._replay.taken

    def rest_of_epoch(self, accumulate: int) -> Generator[list[Served], None, None]:
        """Yields each step's batches up to the end of the epoch, and then resets the iterator."""
        if not self._ran_out:
            batches = epoch_batches(self.train, self.limit, self.served)
            served = (self._serve(batch, waits_for_others=accumulate > 1) for batch in batches)
            for group in chunked(served, accumulate):
                self._ran_out = len(group) < accumulate
                yield group
        self.train.reset()
        self._replay.begin_pass()
        self._ran_out = False

    def _serve(self, batch: Any, waits_for_others: bool) -> Served:
        require_one_label(batch)
        if waits_for_others:  # an iterator may fill the same arrays again for its next batch
            batch = copy(batch)
            batch.data, batch.label = _copies(batch.data), _copies(batch.label)
        task = "" if "" in self.tasks else getattr(batch, "task", "")
        self._replay.record(batch)
        return Served(self.served - 1, task, batch, self._split(batch, task, self.tasks[task]))

    def _iterators(self) -> dict[str, Any]:
        """Returns the iterators that save their own place, by their names in a state."""
        held_out = {f"held out {task}": data for task, data in self.held_out_tasks.items()}
        iterators = {"training": self.train, **held_out}
        return {name: data for name, data in iterators.items() if has_state(data)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "served": self.served,
            "ran out": self._ran_out,
            "iterators": {name: data.state_dict() for name, data in self._iterators().items()},
            "checksum": self._replay.checksum if self._replays else None,
        }

    def load_state_dict(self, state: State, epochs: int) -> None:
        """Goes back to a saved place, before which `epochs` whole epochs had ended."""
        self._ran_out = state.get("ran out", False)
        self._replay_epochs(epochs)
        if self._replays:
            self._replay.fast_forward(epoch_batches(self.train, self.limit), state["served"])
            self._replay.require_checksum(state["checksum"])
        else:
            self._replay.taken = state["served"]
        for name, iterator in self._iterators().items():
            iterator.load_state_dict(state["iterators"][name])

    def _replay_epochs(self, epochs: int) -> None:
        """Reads whole epochs again from the iterators that cannot save their place."""
        reads_held_out = self._replays or not all(map(has_state, self.held_out_tasks.values()))
        for _ in range(epochs):
            if self._replays:
                self._replay.fast_forward(epoch_batches(self.train, self.limit))
                self.train.reset()
            # It may shuffle with the same generator, or be the same iterator.
            if self.held_out_tasks and reads_held_out:
                consume(whole_epochs(self.held_out, self.held_out_limit))
