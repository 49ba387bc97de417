"""Buckets for examples of several sequences. A key has a width for each sequence."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lmbucket.batching.buckets import checked_count, optimal_buckets
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.rounding import ceil_div

Key = tuple[int, ...]


def _cheapest_first(keys: Iterable[Key]) -> list[Key]:
    return sorted(set(keys), key=lambda key: (sum(key), key))


def checked_keys(buckets: Iterable[Any], sides: Sequence[str]) -> list[Key]:
    """Returns the buckets as keys, cheapest first. A single length stands for all the `sides`."""
    keys = []
    for bucket in buckets:
        sizes = tuple(bucket) if np.iterable(bucket) else (bucket,) * len(sides)
        if len(sizes) != len(sides):
            form = ", ".join(f"{side} length" for side in sides)
            raise LmbucketError(f"a bucket is ({form}), not {bucket!r}")
        keys.append(tuple(require_integer("a bucket's length", size) for size in sizes))
    checked_count(len(keys) or 1)
    return _cheapest_first(keys)


def assign_keys(lengths: np.ndarray, keys: list[Key]) -> np.ndarray:
    """Returns the first bucket that each row of `lengths` fits, or -1."""
    numbers = np.full(len(lengths), -1, np.int16)
    for number, key in reversed(list(enumerate(keys))):
        fits = [column <= width for column, width in zip(lengths.T, key, strict=True)]
        numbers[np.logical_and.reduce(fits)] = number
    return numbers


def find_keys(lengths: np.ndarray, count: int, batch_size: int) -> list[Key]:
    """Returns at most `count` keys, from the grid that needs the fewest slots.

    A grid cuts the examples into groups by their first sequence, and each group likewise by the
    others.
    """
    first, others = lengths[:, 0], lengths[:, 1:]
    if not others.size:
        return [(width,) for width in optimal_buckets(first, count, batch_size=batch_size)]

    def grid(groups: int) -> list[Key]:
        widths = optimal_buckets(first, groups, batch_size=batch_size)
        group_of = np.searchsorted(widths, first)
        share = count // len(widths)
        return _cheapest_first(
            (width, *rest)
            for group, width in enumerate(widths)
            for rest in find_keys(others[group_of == group], share, batch_size)
        )

    def slots(keys: list[Key]) -> int:
        rows = np.bincount(assign_keys(lengths, keys), minlength=len(keys))
        batches = ceil_div(rows, batch_size)
        return int(batches @ np.sum(keys, axis=1))

    group_counts = sorted({count // share for share in range(1, count + 1)})
    return min(map(grid, group_counts), key=slots)
