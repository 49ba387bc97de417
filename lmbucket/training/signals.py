"""Turns SIGINT and SIGTERM into requests that are answered between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals. A third signal raises KeyboardInterrupt at once."""
    received: list[int] = []

    def collect(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 2:  # wrappers such as `timeout` deliver one signal twice
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    before = {number: signal.signal(number, collect) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
