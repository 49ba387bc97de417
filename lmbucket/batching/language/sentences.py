"""Streams of whole sentences: bucketed for training, length-sorted for evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmbucket.batching.bucketed import BucketedStream
from lmbucket.batching.buckets import (
    DEFAULT_NUM_BUCKETS,
    checked_buckets,
    checked_count,
    optimal_buckets,
)
from lmbucket.batching.language.rows import Delimiters, SentenceRows
from lmbucket.batching.stream import Batch
from lmbucket.corpus.blocks import counted
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log, require_choice, require_integer

OVERLONG = ("split", "drop", "error")
MAX_BATCH_SLOTS = 2**27
_HISTOGRAM_BINS = 100


@dataclass(frozen=True, kw_only=True)
class BucketOptions:
    batch_size: int = 32
    """Sentences in a batch."""
    batch_tokens: int | None = None
    """Size batches by this hard limit on rows times length, in place of --batch-size."""
    buckets: tuple[int, ...] = ()
    """Bucket lengths, such as 10 20 40. Left out, those that waste the least are found."""
    num_buckets: int = DEFAULT_NUM_BUCKETS
    """The most buckets to find."""
    max_length: int = 256
    """The longest bucket to find."""
    overlong: Literal["split", "drop", "error"] = "split"
    """What happens to a sentence that is longer than the longest bucket."""

    def __post_init__(self) -> None:
        require_batch_slots(require_integer("batch_size", self.batch_size), 1)
        require_integer("max_length", self.max_length)
        checked_count(self.num_buckets)
        longest = max(checked_buckets(self.buckets), default=0)
        require_choice("overlong", self.overlong, OVERLONG)
        budget = self.batch_tokens
        if budget is not None and require_integer("batch_tokens", budget) < longest:
            raise LmbucketError(
                f"one row of bucket {longest} is over batch_tokens {budget}; "
                "raise batch_tokens or use shorter buckets"
            )


def require_batch_slots(rows: int, length: int) -> None:
    if rows * length > MAX_BATCH_SLOTS:
        raise LmbucketError(
            f"a batch of {rows:,} rows by {length:,} tokens is over the limit of "
            f"{MAX_BATCH_SLOTS:,} slots; use a smaller batch or shorter rows"
        )


def kept_sentences(
    fits: np.ndarray, lengths: np.ndarray, longest: object, overlong: str, instead: str
) -> np.ndarray:
    """Returns `fits`, after a warning of any that are dropped, or raises if none may be."""
    if lost := np.count_nonzero(~fits):
        if overlong != "drop" or not lengths[fits].any():
            first = int(fits.argmin())
            raise LmbucketError(
                f"{lost:,} of {len(fits):,} sentences are longer than {longest} tokens (sentence "
                f"{first + 1:,} has {lengths[first].tolist()}); allow longer buckets, or set "
                f"overlong to {instead!r}"
            )
        log.warning(
            "dropping %d of %d sentences, which are longer than %s tokens", lost, len(fits), longest
        )
    return fits


class SentenceStream(BucketedStream):
    """Bucketed batches that serve every target once an epoch; see `SentenceRows` for the arrays.

    `index` is the sentence, which the pieces of a split one share. `order` is seed, shuffle and
    last_batch.
    """

    def __init__(
        self,
        store: Store,
        options: BucketOptions | None = None,
        *,
        delimiters: Delimiters | None = None,
        **order: Any,
    ) -> None:
        self.store = store
        self.options = options or BucketOptions()
        self.delimiters = delimiters or Delimiters.of(store)
        given = checked_buckets(self.options.buckets)
        budget = self.options.batch_tokens
        longest = self.options.max_length
        self._limit = int(given[-1] if given else min(longest, budget or longest))
        self._rows = self._new_rows(self._kept())
        if not len(self._rows.lengths):
            raise LmbucketError("there are no sentences to batch; check that the text is not empty")
        self.buckets = given or self._find_buckets()
        sizes = [int(budget // key if budget else self.options.batch_size) for key in self.buckets]
        require_batch_slots(sizes[-1], self.buckets[-1])
        super().__init__(self._rows.lengths, self.buckets, sizes, **order)

    def _new_rows(self, kept: np.ndarray | None) -> SentenceRows:
        return SentenceRows(self.store, self.delimiters, self._limit, kept)

    def _kept(self) -> np.ndarray | None:
        overlong = self.options.overlong
        if overlong == "split":
            return None
        lengths = self.delimiters.lengths(self.store)
        return kept_sentences(lengths <= self._limit, lengths, self._limit, overlong, "split")

    def _find_buckets(self) -> list[int]:
        lengths = self._rows.lengths
        budget = self.options.batch_tokens
        # Under a budget each bucket has its own rows; the mean stands in for them in the search.
        rows = int(budget / lengths.mean()) if budget else self.options.batch_size
        return optimal_buckets(lengths, self.options.num_buckets, batch_size=rows)

    def collate(self, rows: np.ndarray, key: Any) -> Batch:
        return self._rows.collate(rows, key)

    def stacked_from(self, position: int, slots: int) -> Iterator[tuple[list[int], Batch]]:
        """Yields many batches at once: each bucket's positions, and their rows end to end."""
        epoch, number = divmod(position, self._batches)
        for numbers, examples, key in self.plan(epoch).stacked(number, slots):
            yield (numbers + position - number).tolist(), self._rows.collate(examples.ravel(), key)

    @property
    def fingerprint(self) -> dict[str, Any]:
        budget = self.options.batch_tokens
        size = {"batch_tokens": int(budget)} if budget else {"batch_size": self.batch_sizes[0]}
        return {**self.delimiters.fingerprint(self.store), **size, **self._order_fingerprint()}

    def summary(self) -> dict[str, Any]:
        """Returns where the data goes in an epoch: sentences = used + split + dropped + empty.

        Whole sentences among the `discarded` rows count as dropped.
        """
        lengths = self._rows.sentence_lengths
        rows = self._rows
        discarded = self._discarded()
        overlong = int((lengths > self._limit).sum())
        empty = int((lengths == 0).sum())
        dropped = overlong if self.options.overlong == "drop" else 0
        tokens = rows.targets() - rows.targets(discarded)
        slots = int((self._bucket_batches * self.batch_sizes) @ self.buckets)
        return {
            "sentences": len(lengths),
            "used": len(lengths) - overlong - empty - rows.whole(discarded),
            "split": overlong - dropped,
            "dropped": dropped + rows.whole(discarded),
            "discarded": len(discarded),
            "empty": empty,
            "tokens": tokens,
            "dropped_tokens": (self._new_rows(None) if dropped else rows).targets() - tokens,
            **self._bucket_summary(),
            "slots": slots,
            "padding_share": 1 - int(rows.lengths.sum() - rows.lengths[discarded].sum()) / slots,
            "length_histogram": _histogram(lengths),
        }


def _histogram(lengths: np.ndarray) -> dict[str, Any]:
    """Returns a bin `width`, and `counts` of the lengths from n * width to below the next bin."""
    width = int(lengths.max()) // _HISTOGRAM_BINS + 1
    return {"width": width, "counts": counted(lengths // width).tolist()}
