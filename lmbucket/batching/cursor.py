"""Walking a stream an epoch at a time: iterators, loaders, samplers and the loop all use this."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from lmbucket.batching.state import Resumable, State
from lmbucket.batching.stream import Stream
from lmbucket.errors import require_integer

T = TypeVar("T")


def prefetch(
    stream: Stream[T], stop: int | None = None, depth: int = 2
) -> Generator[T, None, None]:
    """Yields the batches from `stream.position` up to `stop`, or without end, made `depth` ahead.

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
            position += 1
            stream.position = position
            yield batch
    finally:
        worker.shutdown(cancel_futures=True)


def base_iterator(iterator: Any, base: Any) -> Iterator[Any]:
    """Returns the iterator for `base.__iter__` to return.

    That is `iterator` itself, unless a subclass overrides `__iter__`: a loop over it would then
    recurse.
    """
    return iterator if type(iterator).__iter__ is base.__iter__ else iter(iterator.__next__, None)


class EpochCursor(Resumable, Generic[T]):
    """An iterator over the rest of a stream's current epoch, and then over the next.

    Once it has stopped, another `for` or `reset()` opens the next epoch. `reset()` in mid-epoch
    skips the rest, and does nothing before an epoch's first batch, so no whole epoch is skipped.
    """

    def __init__(self, stream: Stream[T], prefetch: int = 0) -> None:
        self.stream = stream
        self._depth = require_integer("prefetch", prefetch, 0)
        self._ahead: Generator[T, None, None] | None = None
        self._span = range(0)  # the positions of the epoch in progress
        # A position between two epochs may be the end of one or the start of the other.
        self._end: int | None = None
        self._stopped = False

    def __len__(self) -> int:
        return len(self.stream)

    def __iter__(self) -> Iterator[T]:
        if self._stopped:
            self._end = None
            self._stopped = False
        return base_iterator(self, EpochCursor)

    def __next__(self) -> T:
        return self._advance(self.stream.batch_at)

    def _advance(self, batch_at: Callable[[int], T]) -> T:
        """Returns the next batch. It comes from the given `batch_at`, unless it is prefetched."""
        stream = self.stream
        position = self.stream.position
        if position == self._end:
            self._stopped = True
            raise StopIteration
        if position not in self._span:
            self.close()
            epoch = stream.epoch_of(position)
            self._span = range(stream.epoch_start(epoch), stream.epoch_start(epoch + 1))
        if self._depth:
            batch = self._next_prefetched()
        else:
            batch = batch_at(position)
            stream.position = position + 1
        if stream.position == self._span.stop:
            self._end = stream.position
            self._stopped = False
            self.close()
        return batch

    def _next_prefetched(self) -> T:
        # Held aside meanwhile, so that after a failure the next call starts a new generator.
        ahead = self._ahead or prefetch(self.stream, self._span.stop, self._depth)
        self._ahead = None
        batch = next(ahead)
        self._ahead = ahead
        return batch

    @property
    def at_end(self) -> bool:
        """Whether the epoch's last batch has been served."""
        return self.stream.position == self._end

    def reset(self) -> None:
        """Goes to the next epoch, unless the current one has not begun."""
        self.close()
        epoch = self.stream.epoch_of(self.stream.position)
        if self.stream.position != self.stream.epoch_start(epoch):
            self.stream.position = self.stream.epoch_start(epoch + 1)
        self._end = None
        self._stopped = False

    def close(self) -> None:
        """Ends the background thread, if there is one. Iteration can go on afterwards."""
        if self._ahead is not None:
            self._ahead.close()
            self._ahead = None

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self.stream.fingerprint

    def _place(self) -> dict[str, Any]:
        """Returns the stream's place, and whether a loop has had its last batch but not stopped."""
        return {**self.stream._place(), "epoch_ending": self.at_end and not self._stopped}

    def _go_to(self, state: State) -> None:
        self.stream._go_to(state)
        self.close()
        self._end = self.stream.position if state.get("epoch_ending") else None
        self._stopped = False
