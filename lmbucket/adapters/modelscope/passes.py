"""Containers whose `for` loops are epochs of a stream, and so can be resumed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from lmbucket.batching.cursor import EpochCursor
from lmbucket.batching.state import Resumable, State
from lmbucket.batching.stream import StreamOf
from lmbucket.errors import require_integer

T = TypeVar("T")


@dataclass
class Epochs:
    """A sampler's `epoch`, shared with the samplers and loaders that are built on it."""

    upcoming: int = 0
    choice: list[int] | None = None  # a new list for each assignment, so each is applied once
    settable: bool = True


class Passes(Resumable, ABC, Generic[T]):
    """Each loop is a whole new epoch, except the first after a load, which ends the saved one.

    Loops may overlap, as in zip(loader, loader); the state is that of the newest.
    """

    _applied_choice: list[int] | None = None
    _next: int | None = None  # the next new loop's epoch, if it is not the one that follows

    def __init__(self, prefetch: int = 0) -> None:
        self._prefetch = prefetch
        self._cursor = self._cursor_at(0)
        self._resuming = False

    def _cursor_at(self, position: int) -> EpochCursor[Any]:
        stream = StreamOf(self._at_position, self.__len__)
        stream.position = position
        return EpochCursor(stream, self._prefetch)

    def __getstate__(self) -> dict[str, Any]:
        if "_cursor" not in vars(self):  # a subclass may skip __init__
            return vars(self)
        cursor = self._cursor_at(0)  # without the thread that reads ahead
        cursor._go_to(self._cursor._place())
        return {**vars(self), "_cursor": cursor}

    @cached_property
    def _epoch_counter(self) -> Epochs:
        return Epochs()

    def _epochs(self) -> Epochs:
        return self._epoch_counter

    def _prepare(self) -> None:
        """Called as a loop is asked for its first item."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _item_at(self, epoch: int, offset: int) -> Any:
        """Returns an item, or as much of it as can be made in a background thread."""

    def _at_position(self, position: int) -> Any:
        return self._item_at(*divmod(position, len(self)))

    def _finish(self, item: Any) -> T:
        """Returns the finished item. This part of the work is done in the caller's thread."""
        return item

    def _following_epoch(self) -> int:
        """Returns the epoch that a new loop would have."""
        if self._next is not None:
            return self._next
        position = self._cursor.stream.position
        if not position or not len(self):
            return 0
        return math.ceil(position / len(self))

    def _apply_assigned_epoch(self) -> None:
        """Takes up a newly assigned epoch. If a loaded state is in that epoch, its loop goes on."""
        choice = self._epochs().choice
        if choice is None or choice is self._applied_choice:
            return
        self._applied_choice = choice
        (self._next,) = choice
        if not self._resuming:
            return
        position = self._cursor.stream.position
        if self._cursor.at_end:
            position -= 1  # it still stands in the epoch that has just ended
        if len(self) and position // len(self) == self._next:
            self._next = None
        else:
            self._cursor = self._cursor_at(0)
            self._resuming = False

    def reset(self) -> None:
        """Leaves the epoch in progress, even a loaded one."""
        self._resuming = False
        self._apply_assigned_epoch()
        position = 0
        if epoch := self._following_epoch():
            self._prepare()  # the length must be final before a position is made of it
            position = epoch * len(self)
        self._cursor = self._cursor_at(position)
        self._next = None

    def __iter__(self) -> Iterator[T]:
        self._apply_assigned_epoch()
        if not self._resuming:
            self.reset()
        return self._loop(self._cursor)

    def _loop(self, cursor: EpochCursor[Any]) -> Iterator[T]:
        self._resuming = False
        self._prepare()
        self._apply_assigned_epoch()
        if len(self):
            following = cursor.stream.position // len(self)
            if not cursor.at_end:
                following += 1
            self._epochs().upcoming = following if self._next is None else self._next
        with closing(cursor):
            for item in cursor if len(self) else ():
                try:
                    finished = self._finish(item)
                except BaseException:
                    cursor.stream.position -= 1  # it was not served, so a resume must not skip it
                    raise
                yield finished

    def _change_length(self) -> None:
        """Prepares for a change of length, and must come before it.

        A loop in progress ends as it began, and the next loop has the next epoch.
        """
        self._apply_assigned_epoch()
        epoch = self._following_epoch()
        unchanged = copy(self)
        cursor = self._cursor
        cursor.close()
        cursor.stream = unchanged._cursor_at(cursor.stream.position).stream
        self._cursor = self._cursor_at(0)
        self._resuming = False
        self._next = epoch

    def _place(self) -> dict[str, Any]:
        self._apply_assigned_epoch()
        place = self._cursor._place()
        return place if self._next is None else place | {"next_epoch": self._next}

    def _go_to(self, state: State) -> None:
        cursor = self._cursor_at(0)
        cursor._go_to(state)
        chosen = state.get("next_epoch")
        self._next = None if chosen is None else require_integer("the saved epoch", chosen, 0)
        is_between_epochs = not cursor.at_end and not cursor.stream.position % max(len(self), 1)
        self._cursor = cursor
        self._resuming = chosen is None or not is_between_epochs
        self._applied_choice = self._epochs().choice
        self._epochs().upcoming = self._following_epoch()
