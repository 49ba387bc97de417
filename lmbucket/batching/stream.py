"""Batch n is a pure function of the data, the settings, the seed and n."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from lmbucket.batching.state import Resumable, State
from lmbucket.errors import require_integer
from lmbucket.rounding import ceil_div

T = TypeVar("T")


FILLER = -1


@dataclass(frozen=True)
class Batch:
    """Named arrays whose first axis is the row.

    `index` holds each row's example, or FILLER; filler rows come last. A row of zeros in every
    array must carry no weight, so that any batch can be filled up without knowing what it holds.
    """

    arrays: Mapping[str, np.ndarray]
    index: np.ndarray
    bucket_key: int
    source: str = ""  # the stream's name, in a mix

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    @property
    def pad(self) -> int:
        return int(np.count_nonzero(self.index == FILLER))

    def shard(self, rank: int, world_size: int) -> "Batch":
        """Returns every `world_size`-th row from `rank` on, filled up so that shards are alike."""
        if world_size == 1:
            return self
        rows = ceil_div(len(self.index), world_size)

        def share(array: np.ndarray, fill: int) -> np.ndarray:
            rank_rows = array[rank::world_size]
            filled = np.full((rows, *array.shape[1:]), fill, array.dtype)
            filled[: len(rank_rows)] = rank_rows
            return filled

        arrays = {name: share(array, 0) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, index=share(self.index, FILLER))


class Stream(Resumable, ABC, Generic[T]):
    """Batches without end, epoch after epoch. `position`, the next one, is the whole state."""

    position: int = 0

    @abstractmethod
    def batch_at(self, position: int) -> T:
        """Returns the batch at a position, whatever was asked for before. It is thread-safe."""

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of batches in an epoch.

        Where epochs differ, override `epoch_start` and `epoch_of` too.
        """

    def epoch_start(self, epoch: int) -> int:
        return epoch * len(self)

    def epoch_of(self, position: int) -> int:
        return position // len(self)

    def epoch(self, epoch: int = 0) -> Iterator[T]:
        """Yields one epoch's batches, and leaves `position` alone."""
        return map(self.batch_at, range(self.epoch_start(epoch), self.epoch_start(epoch + 1)))

    def _place(self) -> dict[str, Any]:
        return {"position": self.position}

    def _go_to(self, state: State) -> None:
        self.position = require_integer("position", state["position"], 0)


class StreamOf(Stream[T]):
    """A stream made of two functions: one gives a position's batch, and one an epoch's length."""

    def __init__(
        self, batch_at: Callable[[int], T], length: Callable[[], int], /, **fingerprint: Any
    ) -> None:
        self._batch_at = batch_at
        self._length = length
        self._fingerprint = fingerprint

    def batch_at(self, position: int) -> T:
        return self._batch_at(position)

    def __len__(self) -> int:
        return self._length()

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._fingerprint
