"""What a collator makes and a task consumes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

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
        """Every `world_size`-th row from `rank` on, filled up so that all shards are alike."""
        if world_size == 1:
            return self
        rows = -(-len(self.index) // world_size)

        def share(array: np.ndarray, fill: int) -> np.ndarray:
            own = array[rank::world_size]
            filled = np.full((rows, *array.shape[1:]), fill, array.dtype)
            filled[: len(own)] = own
            return filled

        arrays = {name: share(array, 0) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, index=share(self.index, FILLER))
