"""Threads take turns on a scorer, whose buffers serve one at a time. A fork waits for a turn."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()
_held: list[Any] = []
_list_lock = threading.Lock()


def new_lock() -> Any:
    lock = threading.RLock()
    with _list_lock:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    """A child must not begin in the middle of another thread's turn, which would never end."""
    _list_lock.acquire()
    _held.extend(_locks)
    for lock in _held:
        lock.acquire()


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _list_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _item_by_item(items: Iterator[Any], lock: Any) -> Iterator[Any]:
    while True:
        with lock:
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


def in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a method under `self.lock`. If it returns an iterator, each item is one turn."""

    @wraps(method)
    def locked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with self.lock:
            result = method(self, *arguments, **keywords)
        return _item_by_item(result, self.lock) if isinstance(result, Iterator) else result

    return locked
