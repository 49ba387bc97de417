"""One continuous token stream, served in fixed windows."""

from typing import Any

import numpy as np

from lmbucket.batching.language.rows import Delimiters
from lmbucket.batching.language.sentences import require_batch_slots
from lmbucket.batching.stream import FILLER, Batch, Stream
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.rounding import ceil_div


class WindowStream(Stream[Batch]):
    """The text as `batch_size` consecutive stretches, a row each, read `window` tokens at a time.

    The text is eos, then each sentence with its eos, so its targets are those of the sentence
    streams; without an eos it is the ids as they stand. Each target is served once: the
    last window is padded. The arrays are those of `SentenceRows`, and "continues", which is 1
    where a row goes on from the batch before. `index` is the stretch. A start token
    takes each eos's place among the inputs.
    """

    def __init__(
        self, store: Store, batch_size: int, window: int, *, delimiters: Delimiters | None = None
    ) -> None:
        self.store = store
        self.delimiters = delimiters or Delimiters.of(store)
        self.batch_size = require_integer("batch_size", batch_size)
        self.window = require_integer("window", window)
        require_batch_slots(self.batch_size, self.window)
        self.targets = len(store.tokens) + (-1 if self.delimiters.eos is None else len(store))
        if self.targets < 1 or not len(store.tokens):
            raise LmbucketError("there is nothing to predict; check that the text is not empty")
        self._tokens = store.tokens
        self._eos_places = np.arange(len(store) + 1, dtype=store.offsets.dtype)
        self._eos_places += store.offsets
        # The longer stretches come first, which leaves any filler rows last.
        shortest, extra = divmod(self.targets, self.batch_size)
        self._sizes = shortest + (np.arange(self.batch_size) < extra)
        self._starts = np.cumsum(self._sizes) - self._sizes

    def __len__(self) -> int:
        return ceil_div(int(self._sizes[0]), self.window)

    def batch_at(self, position: int) -> Batch:
        done = position % len(self) * self.window
        lengths = np.clip(self._sizes - done, 0, self.window).astype(np.int32)
        steps = np.arange(self.window + 1)
        places = (self._starts + done)[:, None] + steps  # (rows, window + 1)
        ids = inputs = self._ids_at(places, self.delimiters.eos)
        if self.delimiters.start is not None:
            inputs = self._ids_at(places, self.delimiters.start)
        real = steps[:-1] < lengths[:, None]
        pad = np.int32(self.delimiters.pad)
        arrays = {
            "inputs": np.where(real, inputs[:, :-1], pad),
            "labels": np.where(real, ids[:, 1:], pad),
            "lengths": lengths,
            "continues": ((lengths > 0) & (done > 0)).astype(np.int32),
        }
        return Batch(arrays, np.where(lengths > 0, np.arange(self.batch_size), FILLER), self.window)

    def _ids_at(self, places: np.ndarray, between: int | None) -> np.ndarray:
        """Returns the ids at these places, with `between` before, between and after sentences."""
        if between is None:
            return self._tokens.take(places, mode="clip").astype(np.int32)
        places = places.astype(self._eos_places.dtype)  # or the search would widen all of those
        ends_so_far = np.searchsorted(self._eos_places, places, side="right")
        ids = self._tokens.take(places - ends_so_far, mode="clip").astype(np.int32)
        ids[self._eos_places[ends_so_far - 1] == places] = between
        return ids

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            **self.delimiters.fingerprint(self.store),
            "batch_size": self.batch_size,
            "window": self.window,
        }

    def summary(self) -> dict[str, Any]:
        slots = len(self) * self.batch_size * self.window
        return {
            "sentences": len(self.store),
            "used": len(self.store),
            "split": 0,
            "dropped": 0,
            "tokens": self.targets,
            "batches": len(self),
            "window": self.window,
            "slots": slots,
            "padding_share": 1 - self.targets / slots,
        }
