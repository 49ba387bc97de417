"""Passes over an array with an entry for each sentence or token, without a second one as long."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

BLOCK = 1 << 18


def mapped_blocks(array: np.ndarray, size: int = BLOCK) -> Iterator[np.ndarray]:
    """Yields the array in blocks. If it maps a file, the pages are given back on the way."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    for start in range(0, len(array), size):
        yield array[start : start + size]
        if isinstance(owner, mmap.mmap) and len(array) > BLOCK:
            owner.madvise(mmap.MADV_DONTNEED)


def counted(values: np.ndarray, size: int = 0) -> np.ndarray:
    """Works as `np.bincount`, without first copying all the values to 64 bits."""
    counts = np.zeros(max(size, int(values.max(initial=0)) + 1), np.int64)
    for block in mapped_blocks(values, max(BLOCK, len(counts))):
        counts += np.bincount(block, minlength=len(counts))
    return counts


def unique_counts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Works as `np.unique` with `return_counts`, without first sorting a copy of all the values."""
    parts = [np.unique(block, return_counts=True) for block in mapped_blocks(values)]
    block_values, block_counts = zip(*parts, strict=True)
    unique, inverse = np.unique(np.concatenate(block_values), return_inverse=True)
    return unique, np.bincount(inverse, np.concatenate(block_counts)).astype(np.int64)


def narrow_type(maximum: int) -> type:
    """Returns a signed type for numbers up to `maximum`, with room to add as much again."""
    if maximum < 1 << 14:
        return np.int16
    if maximum < 1 << 30:
        return np.int32
    return np.int64


class SparseOffsets:
    """The offsets of runs of these `lengths`, each less `extra`. Only every 16th is stored."""

    def __init__(self, lengths: np.ndarray, extra: int) -> None:
        self._lengths = lengths
        self._extra = extra
        groups = lengths[: len(lengths) // 16 * 16].reshape(-1, 16)
        self._stored = np.append(0, groups.sum(axis=1, dtype=np.int64).cumsum())

    def __getitem__(self, runs: np.ndarray) -> np.ndarray:
        group = runs[:, None] // 16 * 16 + np.arange(16)
        before = self._lengths.take(group, mode="clip") * (group < runs[:, None])
        return self._stored[runs // 16] + before.sum(axis=1) - runs * self._extra
