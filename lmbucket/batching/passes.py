"""Containers whose `for` loops are epochs of a stream, and so can be resumed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import copy
from typing import Any, Generic, TypeVar

from lmbucket.batching.epochs import EpochCursor
from lmbucket.batching.stream import Stream, saved_position
from lmbucket.errors import LmbucketError, require_integer

NOT_A_STATE = "the saved position is damaged; pass what state_dict() returned"
T = TypeVar("T")


def saved_counters(state: Any, fingerprint: Mapping[str, Any], *names: str) -> list[int]:
    """The named whole numbers in a saved position that is a dict."""
    position = saved_position(state, fingerprint)
    if not isinstance(position, Mapping):
        raise LmbucketError(NOT_A_STATE)
    return [require_integer(f"the saved {name}", position.get(name), 0) for name in names]


class Passes(ABC, Generic[T]):
    """Each loop is a whole new epoch, except the first after a load, which ends the saved one.

    Loops may overlap, as in zip(loader, loader); the state is that of the newest.
    """

    def __init__(self, prefetch: int = 0) -> None:
        self._prefetch = prefetch
        self._cursor = EpochCursor(_Items(self), prefetch)
        self._resuming = False

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """JSON-able named fields that change whenever the items would."""

    @abstractmethod
    def _item_at(self, epoch: int, offset: int) -> Any:
        """An item, or what can be made of it in a background thread."""

    def _finish(self, item: Any) -> T:
        """The rest of the work on an item, done in the caller's thread."""
        return item

    def reset(self) -> None:
        """Leave the epoch in progress, even a loaded one."""
        self._cursor = EpochCursor(copy(self._cursor.stream), self._prefetch)
        self._resuming = False
        if len(self):
            self._cursor.reset()

    def __iter__(self) -> Iterator[T]:
        if not self._resuming:
            self.reset()
        return self._loop(self._cursor)

    def _loop(self, cursor: EpochCursor[Any]) -> Iterator[T]:
        self._resuming = False
        with closing(cursor):
            for item in cursor if len(self) else ():
                try:
                    finished = self._finish(item)
                except BaseException:
                    cursor.stream.position -= 1  # it was not served, so a resume must not skip it
                    raise
                yield finished

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cursor = EpochCursor(_Items(self), self._prefetch)
        cursor.load_state_dict(state)
        self._cursor, self._resuming = cursor, True


class _Items(Stream[Any]):
    def __init__(self, owner: Passes[Any]) -> None:
        self._owner = owner

    def batch_at(self, position: int) -> Any:
        return self._owner._item_at(*divmod(position, len(self)))

    def __len__(self) -> int:
        return len(self._owner)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._owner.fingerprint
