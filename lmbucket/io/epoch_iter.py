"""The DataIter protocol over an EpochCursor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.epochs import EpochCursor
from lmbucket.batching.stream import Stream


class EpochIter(mx.io.DataIter):
    """A loop gives the rest of the current epoch; another loop, or `reset()`, gives the next."""

    def __init__(self, stream: Stream[Any], prefetch: int = 0) -> None:
        self._cursor = EpochCursor(stream, prefetch)
        self._current: Any = None

    def __len__(self) -> int:
        return len(self._cursor)

    def __iter__(self) -> "EpochIter":
        iter(self._cursor)
        return self

    def next(self) -> mx.io.DataBatch:
        return next(self._cursor)

    def reset(self) -> None:
        """Go to the next epoch, unless the current one has not begun."""
        self._cursor.reset()

    def close(self) -> None:
        """End the prefetching thread now, not at the end of the epoch."""
        self._cursor.close()

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, and the same on every rank."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)

    # DataIter's older protocol: advance, then ask for the parts.

    def iter_next(self) -> bool:
        self._current = next(self, None)
        return self._current is not None

    def getdata(self) -> list[mx.nd.NDArray]:
        return self._current.data

    def getlabel(self) -> list[mx.nd.NDArray]:
        return self._current.label

    def getindex(self) -> np.ndarray:
        return self._current.index

    def getpad(self) -> int:
        return self._current.pad
