"""The keys and values of the texts that are being written, each token's stored once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

_ROOM_A_TEXT = 64  # tokens


class KeyStore:
    """A table for each layer. A row is free again once no `Texts` that names it is alive."""

    def __init__(self, layers: int, new_table: Callable[[int], Any]) -> None:
        self.tables: list[Any] = [None] * layers
        self.users: WeakSet[Texts] = WeakSet()
        self._new_table, self._size, self._free = new_table, 0, np.zeros(0, np.int32)

    def take_rows(self, count: int, texts: int) -> np.ndarray:
        if count > len(self._free):
            is_used = np.zeros(self._size, bool)
            for user in list(self.users):
                for rows in user.rows:
                    is_used[rows] = True
            needed = int(is_used.sum()) + count
            if needed + needed // 4 > self._size:
                self._grow(needed + max(needed // 2, _ROOM_A_TEXT * texts))
            spare = np.arange(len(is_used), self._size)
            self._free = np.append(np.flatnonzero(~is_used), spare).astype(np.int32)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _grow(self, size: int) -> None:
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
