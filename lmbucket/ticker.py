"""Says now and then how far a long job has come."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from lmbucket.errors import log

T = TypeVar("T")
SECONDS = 3.0


def ticking(items: Iterable[T], what: str, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
    """Yields the items, and every few seconds logs the sum of their sizes so far."""
    done = 0
    last_logged = time.monotonic()
    for item in items:
        done += size(item)
        if time.monotonic() - last_logged > SECONDS:
            log.info("%s: %s", what, f"{done:,}")
            last_logged = time.monotonic()
        yield item
