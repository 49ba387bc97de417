"""Batches made ahead, in a background thread."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lmbucket.batching.stream import Stream
from lmbucket.errors import require_integer

T = TypeVar("T")


def prefetch(
    stream: Stream[T], stop: int | None = None, depth: int = 2
) -> Generator[T, None, None]:
    """The batches from `stream.position` up to `stop`, or without end, made `depth` ahead.

    `stream.position` counts the batches handed out, not those made, so a state saved at any time
    is exact; moving it discards what was made ahead. A failure is raised in its batch's turn.
    The thread ends with the generator.
    """
    require_integer("prefetch depth", depth)
    worker = ThreadPoolExecutor(1, "lmbucket-prefetch")
    ahead: deque[Future[T]] = deque()
    position = stream.position
    try:
        while stop is None or stream.position < stop:
            if position != stream.position:
                position = stream.position
                ahead.clear()
            while len(ahead) <= depth and (stop is None or position + len(ahead) < stop):
                ahead.append(worker.submit(stream.batch_at, position + len(ahead)))
            batch = ahead.popleft().result()
            stream.position = position = position + 1
            yield batch
    finally:
        worker.shutdown(cancel_futures=True)
