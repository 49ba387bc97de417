"""The keys and values of the sequences that are being generated, each token's stored once."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from lmbucket import resources

_SPARE_ROWS_A_SEQUENCE = 64
_UNCHECKED_BYTES = 1 << 25  # for less, asking what is free would slow short texts down


class KVView(NamedTuple):
    """The part of a cache that one pass reads and writes. Sequences may share rows."""

    tables: Sequence[Any]  # for each layer, (rows, 2 * key width) keys and values
    new_rows: np.ndarray  # the row that each of this pass's tokens fills
    key_counts: np.ndarray  # each sequence's whole length
    key_rows: np.ndarray  # for each sequence, the rows of its earlier tokens and then of the new


class KVCache:
    """A table for each layer. A row is free again once no `Sequences` that names it is alive.

    `token_bytes` is what a row of all the tables takes of the host's memory.
    """

    def __init__(self, layers: int, new_table: Callable[[int], Any], token_bytes: int) -> None:
        self.tables: list[Any] = [None] * layers
        self.users: WeakSet[Sequences] = WeakSet()
        self._new_table = new_table
        self._token_bytes = token_bytes
        self._size = 0
        self._free_rows = np.zeros(0, np.int32)

    def allocate(self, count: int, sequences: int) -> np.ndarray:
        """Returns `count` free rows. The tables grow if they must, with room for more steps."""
        if count > len(self._free_rows):
            is_used = np.zeros(self._size, bool)
            for user in list(self.users):
                for rows in user.rows:
                    is_used[rows] = True
            needed = int(is_used.sum() + count)  # an int32 would overflow as bytes
            if needed + needed // 4 > self._size:
                wanted = needed + max(needed // 2, _SPARE_ROWS_A_SEQUENCE * int(sequences))
                self._grow(self._affordable_size(needed, wanted))
            added = np.arange(len(is_used), self._size)
            self._free_rows = np.append(np.flatnonzero(~is_used), added).astype(np.int32)
        rows = self._free_rows[:count]
        self._free_rows = self._free_rows[count:]
        return rows

    def _affordable_size(self, needed: int, wanted: int) -> int:
        """Spare rows only save time, so they take at most half of the memory that is left."""
        if wanted * self._token_bytes < _UNCHECKED_BYTES:
            return wanted
        free = resources.free_memory()
        resources.require_memory(
            (needed - self._size) * self._token_bytes,
            "going on with these texts",
            "lower --beam or --max-length",
            free,
        )
        spare = self._size + free / self._token_bytes - needed
        if wanted - needed <= spare / 2:
            return wanted
        return self._size if needed <= self._size else needed + int(spare / 2)

    def _grow(self, size: int) -> None:
        if size == self._size:
            return
        for layer, old_table in enumerate(self.tables):
            self.tables[layer] = self._new_table(size)
            if old_table is not None:
                self.tables[layer][: self._size] = old_table
        self._size = size


@dataclass(frozen=True, eq=False)
class Sequences:
    """For each sequence, the ids in its window, and each id's row in the cache."""

    cache: KVCache
    ids: Sequence[np.ndarray]
    rows: Sequence[np.ndarray]

    def __post_init__(self) -> None:
        self.cache.users.add(self)

    def select(self, numbers: Sequence[int]) -> "Sequences":
        ids = [self.ids[number] for number in numbers]
        rows = [self.rows[number] for number in numbers]
        return Sequences(self.cache, ids, rows)

    def copied_to(self, cache: KVCache) -> "Sequences":
        """Returns the same sequences in another cache. Rows that they share stay shared."""
        old_rows = np.unique(np.concatenate(self.rows))
        new_rows = cache.allocate(len(old_rows), len(self.rows))
        if len(old_rows):
            for table, old_table in zip(cache.tables, self.cache.tables, strict=True):
                table[new_rows] = old_table[old_rows]
        rows = [new_rows[np.searchsorted(old_rows, rows)] for rows in self.rows]
        return Sequences(cache, self.ids, rows)


def join_sequences(parts: Sequence[Sequences]) -> Sequences:
    """Returns all the parts' sequences in one cache: the one from which most need not be copied."""
    tokens: Counter[KVCache] = Counter()
    for part in parts:
        tokens[part.cache] += sum(map(len, part.rows))
    cache = max(tokens, key=tokens.__getitem__)
    moved = [part if part.cache is cache else part.copied_to(cache) for part in parts]
    ids = [ids for part in moved for ids in part.ids]
    return Sequences(cache, ids, [rows for part in moved for rows in part.rows])
