"""Walking a stream an epoch at a time."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, TypeVar

from lmbucket.batching.prefetch import prefetch as prefetched
from lmbucket.batching.stream import Stream
from lmbucket.errors import require_integer

T = TypeVar("T")


class EpochCursor(Generic[T]):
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

    def __iter__(self) -> "EpochCursor[T]":
        if self._stopped:
            self._end, self._stopped = None, False
        return self

    def __next__(self) -> T:
        return self.take(self.stream.batch_at)

    def take(self, batch_at: Callable[[int], T]) -> T:
        """`next`, through a stand-in for the stream's `batch_at` unless batches are prefetched."""
        stream, position = self.stream, self.stream.position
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
            self._end, self._stopped = stream.position, False
            self.close()
        return batch

    def _next_prefetched(self) -> T:
        # Held aside meanwhile, so that after a failure the next call starts a new generator.
        ahead = self._ahead or prefetched(self.stream, self._span.stop, self._depth)
        self._ahead = None
        batch = next(ahead)
        self._ahead = ahead
        return batch

    def reset(self) -> None:
        self.close()
        epoch = self.stream.epoch_of(self.stream.position)
        if self.stream.position != self.stream.epoch_start(epoch):
            self.stream.position = self.stream.epoch_start(epoch + 1)
        self._end, self._stopped = None, False

    def close(self) -> None:
        """End the background thread, if there is one. Iteration can go on afterwards."""
        if self._ahead is not None:
            self._ahead.close()
            self._ahead = None

    def state_dict(self) -> dict[str, Any]:
        """The stream's state, and whether a loop has had its last batch and is yet to stop."""
        ending = self.stream.position == self._end and not self._stopped
        return {**self.stream.state_dict(), "epoch_ending": ending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)
        self.close()
        self._end = self.stream.position if state.get("epoch_ending") else None
        self._stopped = False
