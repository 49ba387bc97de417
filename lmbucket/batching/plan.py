"""One epoch's batches of indices and their bucket keys, worked out from lengths alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmbucket.batching.stream import FILLER
from lmbucket.corpus.blocks import BLOCK, counted
from lmbucket.errors import LmbucketError, require_integer

_MOST_STACKED = 512


@dataclass(frozen=True)
class Plan:
    """`plan[n]` is batch n's examples, filled up with FILLER, and its bucket key."""

    order: np.ndarray  # every example once; a batch is a run of it
    table: np.ndarray  # a line for each batch: the run's start and stop, the rows, the key

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        start, stop, rows, key = self.table[number].tolist()
        if stop - start == rows:
            return self.order[start:stop].astype(np.int64), key
        return np.append(self.order[start:stop], np.full(rows - (stop - start), FILLER)), key

    def stacked(self, first: int, slots: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Gathers the batches from `first` on, up to about `slots`, by their shape.

        Yields the batches' numbers, their examples as (batches, rows), and their key.
        """
        table = self.table[first : first + _MOST_STACKED]
        table = table[: 1 + np.searchsorted(np.cumsum(table[:, 2] * table[:, 3]), slots)]
        for rows, key in set(zip(table[:, 2].tolist(), table[:, 3].tolist(), strict=True)):
            numbers = np.flatnonzero((table[:, 2] == rows) & (table[:, 3] == key))
            places = table[numbers, :1] + np.arange(rows)
            examples = self.order.take(places, mode="clip")
            examples[places >= table[numbers, 1:2]] = FILLER
            yield first + numbers, examples, key

    @property
    def left_out(self) -> np.ndarray:
        """The examples that no batch holds."""
        edges = np.zeros(len(self.order) + 1, np.int8)
        edges[self.table[:, 0]] += 1
        edges[self.table[:, 1]] -= 1
        return self.order[edges[:-1].cumsum(dtype=np.int8) == 0]

    @property
    def slots(self) -> int:
        """The places in all batches, padding and filler included."""
        return int(self.table[:, 2] @ self.table[:, 3])

    @property
    def keys(self) -> list[int]:
        return self.table[:, 3].tolist()


def assign_buckets(lengths: np.ndarray, buckets: Sequence[int]) -> np.ndarray:
    """Returns for each length the number of the first of the ascending `buckets` that fits it."""
    if len(lengths) and lengths.max() > buckets[-1]:
        raise LmbucketError(
            f"example {lengths.argmax()} has length {lengths.max()}, and the largest bucket is "
            f"{buckets[-1]}; add a larger one"
        )
    dtype = np.uint8 if len(buckets) < 256 else np.uint16  # which NumPy sorts by radix
    numbers = np.empty(len(lengths), dtype)
    for start in range(0, len(lengths), BLOCK):
        numbers[start : start + BLOCK] = np.searchsorted(buckets, lengths[start : start + BLOCK])
    return numbers


def _by_bucket(bucket_of: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns a stable argsort, made a block at a time, and in 32 bits where those suffice."""
    order = np.empty(len(bucket_of), np.int32 if len(bucket_of) < 1 << 31 else np.int64)
    free = np.cumsum(counts) - counts
    for start in range(0, len(order), BLOCK):
        block = bucket_of[start : start + BLOCK]
        block_counts = np.bincount(block, minlength=len(counts))
        block_starts = np.cumsum(block_counts) - block_counts
        places = np.arange(len(block)) + np.repeat(free - block_starts, block_counts)
        order[places] = start + np.argsort(block, kind="stable")
        free += block_counts
    return order


def bucketed_plan(
    lengths: np.ndarray,
    buckets: Sequence[int],
    batch_size: int | Sequence[int],
    generator: np.random.Generator | None = None,
    full_only: bool = False,
) -> Plan:
    """Plans batches within buckets; `batch_size` may be a list with an entry for each bucket.

    A generator regroups each bucket and shuffles all batches together, so that every bucket is
    spread over the whole epoch. The number of batches does not depend on it.
    """
    bucket_of = assign_buckets(np.asarray(lengths), buckets)
    counts = counted(bucket_of, len(buckets))
    order = _by_bucket(bucket_of, counts)
    stops = np.cumsum(counts)
    del bucket_of
    tables = []
    start = 0
    sizes = np.broadcast_to(batch_size, len(buckets))
    for key, rows, stop in zip(buckets, sizes, stops, strict=True):
        if generator is not None:
            generator.shuffle(order[start:stop])
        left_out = (stop - start) % rows if full_only else 0
        tables.append(_cut(start, stop - left_out, rows, key))
        start = stop
    table = np.concatenate(tables)
    del tables  # shuffling makes one more copy
    return _shuffled(order, table, generator)


def sorted_plan(
    lengths: np.ndarray, batch_size: int, generator: np.random.Generator | None = None
) -> Plan:
    """Plans batches of neighbours in length, each keyed by its longest. Only the last has filler.

    A generator breaks ties and shuffles the batches. Their number does not depend on the lengths.
    """
    lengths = np.asarray(lengths)
    order = np.arange(len(lengths)) if generator is None else generator.permutation(len(lengths))
    order = order[np.argsort(lengths[order], kind="stable")]
    table = _cut(0, len(order), batch_size, 0)
    table[:, 3] = lengths[order[table[:, 1] - 1]]
    return _shuffled(order, table, generator)


def bounded_plan(lengths: np.ndarray, batch_size: int, slots: int) -> Plan:
    """Plans length-sorted batches without filler, each within `slots` or of a single row."""
    order = np.argsort(lengths, kind="stable")
    lines = []
    stop = len(order)
    while stop:
        key = int(lengths[order[stop - 1]])
        rows = min(stop, batch_size, max(1, slots // max(key, 1)))
        lines.append((stop - rows, stop, rows, key))
        stop -= rows
    return Plan(order, np.array(lines[::-1], np.int64).reshape(-1, 4))


def _cut(start: int, stop: int, rows: int, key: int) -> np.ndarray:
    starts = np.arange(start, stop, require_integer("batch_size", rows))
    return np.column_stack(np.broadcast_arrays(starts, np.minimum(starts + rows, stop), rows, key))


def _shuffled(order: np.ndarray, table: np.ndarray, generator: np.random.Generator | None) -> Plan:
    return Plan(order, table if generator is None else table[generator.permutation(len(table))])
