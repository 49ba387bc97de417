"""Source and target sentences, bucketed on both lengths."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.batching.bucketed import BucketedStream
from lmbucket.batching.buckets import checked_count, optimal_buckets
from lmbucket.batching.language.rows import Delimiters, SentenceRows
from lmbucket.batching.language.sentences import BucketOptions, kept_sentences, require_batch_slots
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer

Key = tuple[int, int]


def _cheapest_first(keys: Iterable[Key]) -> list[Key]:
    return sorted(set(keys), key=lambda key: (sum(key), key))


def _checked_keys(buckets: Iterable[Any]) -> list[Key]:
    """A single length stands for both."""
    keys = []
    for bucket in buckets:
        sizes = tuple(bucket) if np.iterable(bucket) else (bucket, bucket)
        if len(sizes) != 2:
            raise LmbucketError(f"a bucket is (source length, target length), not {bucket!r}")
        source, target = (require_integer("a bucket's length", size) for size in sizes)
        keys.append((source, target))
    checked_count(len(keys) or 1)
    return _cheapest_first(keys)


def _assigned(lengths: np.ndarray, keys: list[Key]) -> np.ndarray:
    """The first bucket that each pair fits, or -1."""
    numbers = np.full(len(lengths), -1, np.int16)
    for number, (source, target) in reversed(list(enumerate(keys))):
        numbers[(lengths[:, 0] <= source) & (lengths[:, 1] <= target)] = number
    return numbers


def _find_keys(lengths: np.ndarray, count: int, rows: int) -> list[Key]:
    """The best of the grids that cut the sources into groups, and then each group's targets."""

    def grid(groups: int) -> list[Key]:
        sources = optimal_buckets(lengths[:, 0], groups, batch_size=rows)
        group_of, each = np.searchsorted(sources, lengths[:, 0]), count // len(sources)
        return _cheapest_first(
            (source, target)
            for group, source in enumerate(sources)
            for target in optimal_buckets(lengths[group_of == group, 1], each, batch_size=rows)
        )

    def slots(keys: list[Key]) -> int:
        batches = -(-np.bincount(_assigned(lengths, keys), minlength=len(keys)) // rows)
        return int(batches @ np.sum(keys, axis=1))

    return min(map(grid, sorted({count // each for each in range(1, count + 1)})), key=slots)


class PairedStream(BucketedStream):
    """Arrays: "inputs" (the sources), "targets", "labels" (the targets one step ahead), "lengths"
    (of the real labels), "input_lengths" and "target_lengths". A key is a pair of lengths."""

    def __init__(
        self,
        store: Store,
        options: BucketOptions,
        targets: Store,
        buckets: Iterable[Any],
        *,
        delimiters: Delimiters,
        **order: Any,
    ) -> None:
        if len(store) != len(targets) or not len(store):
            raise LmbucketError(
                f"there are {len(store):,} sentences and {len(targets):,} targets; give each "
                "sentence its target"
            )
        self.store, self.targets, self.delimiters = store, targets, delimiters
        lengths, given = np.column_stack([store.lengths, targets.lengths]), _checked_keys(buckets)
        if not lengths.all():
            raise LmbucketError(
                f"pair {lengths.min(axis=1).argmin() + 1:,} has an empty side; leave it out"
            )
        budget, limits = options.batch_tokens, given or [(options.max_length,) * 2]
        fits = _assigned(lengths, limits) >= 0
        kept = kept_sentences(fits, lengths, limits[-1], options.overlong, "drop")
        self._sides = [SentenceRows(side, delimiters, None, kept) for side in (store, targets)]
        lengths = lengths[kept]
        rows = max(1, int(budget / lengths.sum(axis=1).mean())) if budget else options.batch_size
        self.buckets = given or _find_keys(lengths, options.num_buckets, rows)
        sizes = [int(budget // sum(key) if budget else rows) for key in self.buckets]
        if not sizes[-1]:
            raise LmbucketError(
                f"one row of bucket {self.buckets[-1]} is over batch_tokens {budget}; raise it"
            )
        require_batch_slots(sizes[-1], sum(self.buckets[-1]))
        super().__init__(_assigned(lengths, self.buckets), range(len(sizes)), sizes, **order)

    def collate(self, rows: np.ndarray, key: Any) -> Batch:
        source, target = (side.collate(rows, n) for side, n in zip(self._sides, key, strict=True))
        arrays = {**target.arrays, "inputs": source["inputs"], "targets": target["inputs"]}
        for name, side in zip(("input_lengths", "target_lengths"), self._sides, strict=True):
            arrays[name] = side.lengths[rows].astype(np.int32) * (rows != FILLER)
        return replace(target, arrays=arrays, bucket_key=key)

    @property
    def fingerprint(self) -> dict[str, Any]:
        known = {"targets": self.targets.fingerprint, "batch_sizes": self.batch_sizes}
        return {**self.delimiters.fingerprint(self.store), **known, **self._order()}

    def summary(self) -> dict[str, Any]:
        """As a SentenceStream's. Tokens are the targets' labels, and slots those of both sides."""
        out, pairs, target = self._discarded(), len(self.store), self._sides[1]
        used, tokens = len(target.lengths) - len(out), target.targets() - target.targets(out)
        slots = int((self._bucket_batches * self.batch_sizes) @ np.sum(self.buckets, axis=1))
        filled = sum(int(side.lengths.sum() - side.lengths[out].sum()) for side in self._sides)
        return {
            **{"sentences": pairs, "used": used, "split": 0, "dropped": pairs - used},
            **{"discarded": len(out), "empty": 0, "tokens": tokens},
            "dropped_tokens": len(self.targets.tokens) - pairs - tokens,
            **self._layout(),
            **{"slots": slots, "padding_share": 1 - filled / slots},
        }
