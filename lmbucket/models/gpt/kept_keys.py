"""The keys and values of the texts that are being written, each token's stored once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from lmbucket import resources

_ROOM_A_TEXT = 64  # tokens
_UNCHECKED_BYTES = 1 << 25  # for less, asking what is free would slow short texts down


class KeyStore:
    """A table for each layer. A row is free again once no `Texts` that names it is alive.

    `token_bytes` is what a row of all the tables takes of the host's memory.
    """

    def __init__(self, layers: int, new_table: Callable[[int], Any], token_bytes: int) -> None:
        self._token_bytes = token_bytes
        self.tables: list[Any] = [None] * layers
        self.users: WeakSet[Texts] = WeakSet()
        self._new_table, self._size, self._free = new_table, 0, np.zeros(0, np.int32)

    def take_rows(self, count: int, texts: int) -> np.ndarray:
        if count > len(self._free):
            is_used = np.zeros(self._size, bool)
            for user in list(self.users):
                for rows in user.rows:
                    is_used[rows] = True
            needed = int(is_used.sum() + count)  # an int32 would overflow as bytes
            if needed + needed // 4 > self._size:
                wanted = needed + max(needed // 2, _ROOM_A_TEXT * int(texts))
                self._grow(self._affordable_size(needed, wanted))
            spare = np.arange(len(is_used), self._size)
            self._free = np.append(np.flatnonzero(~is_used), spare).astype(np.int32)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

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
        for depth, old in enumerate(self.tables):
            self.tables[depth] = self._new_table(size)
            if old is not None:
                self.tables[depth][: self._size] = old
        self._size = size


@dataclass(frozen=True, eq=False)
class Texts:
    """For each text, the ids in its window, and the store's row for each."""

    store: KeyStore
    ids: Sequence[np.ndarray]
    rows: Sequence[np.ndarray]

    def __post_init__(self) -> None:
        self.store.users.add(self)

    def select(self, numbers: Sequence[int]) -> "Texts":
        return Texts(self.store, [self.ids[n] for n in numbers], [self.rows[n] for n in numbers])
