"""A task's place in its batches, whatever kind of iterable holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from lmbucket.batching.cursor import EpochCursor
from lmbucket.batching.replay import Replay, has_state, runs_only_once
from lmbucket.batching.state import Resumable, State, counters
from lmbucket.batching.stream import Stream
from lmbucket.errors import LmbucketError


class TaskReader(Resumable, ABC):
    """Goes through a task pass by pass. Looking ahead does not move the saved place."""

    outlasts_pass = False  # whether the next pass depends on the place, as a reshuffle does

    def __init__(self, name: str, source: Any) -> None:
        self.name = name
        self.source = source

    @abstractmethod
    def has_next(self) -> bool:
        """Returns whether this pass holds another batch. A pass without any is an error."""

    @abstractmethod
    def take(self) -> Any:
        """Returns the batch that `has_next` promised."""

    @abstractmethod
    def restart(self) -> None:
        """Begins the next pass, unless nothing was taken from this one."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self.has_next():
            raise StopIteration
        return self.take()

    def clone(self) -> "TaskReader":
        """Returns a reader at this place, which can restart without moving this one."""
        return copy(self)

    def _empty(self) -> LmbucketError:
        return LmbucketError(f"task {self.name!r} is empty; give it batches or leave it out")


class _SequenceReader(TaskReader):
    def __init__(self, name: str, source: Any) -> None:
        super().__init__(name, source)
        self._taken = 0
        self.has_next()

    def has_next(self) -> bool:
        if not len(self.source):
            raise self._empty()
        return self._taken < len(self.source)

    def take(self) -> Any:
        batch = self.source[self._taken]
        self._taken += 1
        return batch

    def restart(self) -> None:
        self._taken = 0

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"batches": len(self.source), **getattr(self.source, "fingerprint", {})}

    def _place(self) -> dict[str, Any]:
        return {"position": {"taken": self._taken}}

    def _go_to(self, state: State) -> None:
        (self._taken,) = counters(state, "taken")


class _StreamReader(EpochCursor[Any], TaskReader):
    """A pass is an epoch. The first is the one that holds `position`, which is left alone."""

    outlasts_pass = True
    take = EpochCursor.__next__
    restart = EpochCursor.reset

    def __init__(self, name: str, source: Stream[Any]) -> None:
        TaskReader.__init__(self, name, source)
        if not len(source):
            raise self._empty()
        super().__init__(copy(source))
        self.stream.position = source.epoch_start(source.epoch_of(source.position))

    def has_next(self) -> bool:
        return not self.at_end

    def clone(self) -> TaskReader:
        clone = copy(self)
        clone.stream = copy(self.stream)
        return clone

    def _place(self) -> dict[str, Any]:
        position = self.stream.position
        epoch = self.stream.epoch_of(position)
        if self.at_end:
            epoch -= 1  # it still stands in the epoch that has just ended
        return {"position": {"epoch": epoch, "batch": position}}

    def _go_to(self, state: State) -> None:
        epoch, position = counters(state, "epoch", "batch")
        ending = position == self.stream.epoch_start(epoch + 1)
        super()._go_to({"position": position, "epoch_ending": ending})


class _IteratorReader(TaskReader):
    """Resumes by the source's own state if it has one, and else by reading the pass again."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__(name, source)
        self.outlasts_pass = has_state(source)
        self._begin_pass()

    def _begin_pass(self) -> None:
        if hasattr(self.source, "reset"):
            self.source.reset()
        self._replay = Replay()
        self._open()

    def _open(self) -> None:
        self._iterator = self.source if isinstance(self.source, Iterator) else iter(self.source)
        self._peeked: list[Any] | None = None  # once looked at: [the next batch], or [] at the end
        self._state_before_peek = None

    def _source_state(self) -> Any:
        return self.source.state_dict() if self.outlasts_pass else None

    def has_next(self) -> bool:
        if self._peeked is None:
            self._state_before_peek = self._source_state()
            try:  # not by islice, whose call of iter() can begin a DataIter's next epoch
                self._peeked = [next(self._iterator)]
            except StopIteration:
                self._peeked = []
        if not self._peeked and not self._replay.taken:
            raise self._empty()
        return bool(self._peeked)

    def take(self) -> Any:
        (batch,) = self._peeked or []
        self._peeked = None
        self._replay.record(batch)
        return batch

    def restart(self) -> None:
        if not self._replay.taken and self._peeked:
            if isinstance(self.source, Iterator):
                return
            if self.outlasts_pass:  # a look ahead must not cost it an epoch
                self.source.load_state_dict(self._state_before_peek)
        if self._replay.taken:
            _require_restartable(self.name, self.source)
        self._begin_pass()

    def clone(self) -> TaskReader:
        clone = copy(self)
        clone._replay = copy(self._replay)
        return clone

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"has_state": self.outlasts_pass}

    def _place(self) -> dict[str, Any]:
        source_state = self._source_state() if self._peeked is None else self._state_before_peek
        return {"position": {"taken": self._replay.taken, "own": source_state}}

    def _go_to(self, state: State) -> None:
        (taken,) = counters(state, "taken")
        if self.outlasts_pass:
            self.source.load_state_dict(state["position"].get("own"))
            self._replay.taken = taken
            self._open()
        else:
            self._replay.fast_forward(self._iterator, taken)


def _require_restartable(name: str, source: Any) -> None:
    if runs_only_once(source):
        raise LmbucketError(
            f"task {name!r} has to restart, but it is an iterator that runs only once; "
            "pass a list, a loader, or an object with reset()"
        )


def open_reader(name: str, source: Any) -> TaskReader:
    if isinstance(source, Stream):
        return _StreamReader(name, source)
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, Sequence | np.ndarray) or (indexed and not isinstance(source, Iterable)):
        return _SequenceReader(name, source)
    if not isinstance(source, Iterable):
        raise LmbucketError(f"task {name!r} must be an iterable of batches, not {source!r:.80}")
    return _IteratorReader(name, source)


def next_pass(name: str, reader: Any, source: Any) -> TaskReader:
    """Returns a reader for the pass after that of `reader`, which may be any iterator, or None."""
    if not isinstance(reader, TaskReader) or reader.source is not source:
        if reader is source:
            _require_restartable(name, source)
        return open_reader(name, source)
    clone = reader.clone()
    clone.restart()
    return clone


def next_batch(name: str, readers: dict[str, Any], source: Any) -> Any:
    """Returns a task's next batch. At the end of a pass, a new reader goes into `readers`."""
    if name in readers:
        with suppress(StopIteration):
            return next(readers[name])
    readers[name] = next_pass(name, readers.get(name), source)
    return next(readers[name])
