"""Resuming a source of batches that cannot save its place, by reading it again."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError


def has_state(source: Any) -> bool:
    """Returns whether `source` saves and loads its own place, and so needs no replay."""
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def runs_only_once(source: Any) -> bool:
    """Returns whether `source` cannot begin another pass, as a generator cannot."""
    return isinstance(source, Iterator) and not hasattr(source, "reset")


class Replay:
    """A reader's place in a source: the number of batches taken from the current pass.

    Given `arrays_of`, which returns a batch's contiguous arrays, it also keeps a checksum of the
    batches of all passes. That shows whether the source gave the same batches the second time.
    """

    def __init__(self, arrays_of: Callable[[Any], Iterable[np.ndarray]] | None = None) -> None:
        self._arrays_of = arrays_of
        self.taken = 0
        self.checksum = 0

    def begin_pass(self) -> None:
        self.taken = 0

    def record(self, batch: Any) -> None:
        """Moves the place past a batch that the reader has taken."""
        self.taken += 1
        if self._arrays_of is not None:
            for array in self._arrays_of(batch):
                self.checksum = zlib.crc32(array.data, self.checksum)

    def fast_forward(self, batches: Iterable[Any], count: int | None = None) -> None:
        """Reads and records the first `count` batches of a new pass, or all of them."""
        self.begin_pass()
        for batch in islice(batches, count):
            self.record(batch)
        if count is not None and self.taken < count:
            raise LmbucketError(
                f"cannot resume: the data ends before the {count} batches that were already "
                "taken. Restore the data, or start afresh"
            )

    def require_checksum(self, saved: int) -> None:
        if saved != self.checksum:
            raise LmbucketError(
                "cannot resume: the iterator gives other batches than it did. Restore its data, "
                "and seed what shuffles them; or use one of lmbucket's, which keep their place"
            )
