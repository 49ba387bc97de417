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


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the counts, which would first sort a copy of them all."""
    parts = [np.unique(block, return_counts=True) for block in mapped_blocks(values)]
    found, which = np.unique(np.concatenate([own for own, _ in parts]), return_inverse=True)
    return found, np.bincount(which, np.concatenate([own for _, own in parts])).astype(np.int64)


def narrow_type(most: int) -> type:
    """A signed type for numbers up to `most`, with room to add as much again."""
    return np.int16 if most < 1 << 14 else np.int32 if most < 1 << 30 else np.int64


class SparseOffsets:
    """Where runs of these `lengths`, each less `extra`, begin. It stores every sixteenth place."""

    def __init__(self, lengths: np.ndarray, extra: int) -> None:
        self._lengths, self._extra = lengths, extra
        groups = lengths[: len(lengths) // 16 * 16].reshape(-1, 16)
        self._stored = np.append(0, groups.sum(axis=1, dtype=np.int64).cumsum())

    def __getitem__(self, runs: np.ndarray) -> np.ndarray:
        group = runs[:, None] // 16 * 16 + np.arange(16)
        before = self._lengths.take(group, mode="clip") * (group < runs[:, None])
        return self._stored[runs // 16] + before.sum(axis=1) - runs * self._extra
