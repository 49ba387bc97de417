"""Passes over an array with an entry for each sentence or token, without a second one as long."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

BLOCK = 1 << 18


def mapped_blocks(array: np.ndarray, size: int = BLOCK) -> Iterator[np.ndarray]:
    """If a file is mapped there, its pages are given back as the pass goes on."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    for start in range(0, len(array), size):
        yield array[start : start + size]
        if isinstance(owner, mmap.mmap) and len(array) > BLOCK:
            owner.madvise(mmap.MADV_DONTNEED)


def counted(values: np.ndarray, size: int = 0) -> np.ndarray:
    """`np.bincount`, which would first copy them all to 64 bits."""
    counts = np.zeros(max(size, int(values.max(initial=0)) + 1), np.int64)
    for block in mapped_blocks(values, max(BLOCK, len(counts))):
        counts += np.bincount(block, minlength=len(counts))
    return counts


def narrow_type(most: int) -> type:
    """A signed type for numbers up to `most`, with room to add as much again."""
    return np.int16 if most < 1 << 14 else np.int32 if most < 1 << 30 else np.int64
