"""The bucket boundaries that waste the least."""

from collections.abc import Iterable

import numpy as np

from lmbucket.corpus.blocks import unique_counts
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.rounding import ceil_div

MAX_BUCKETS = 1024
DEFAULT_NUM_BUCKETS = 16


def checked_count(count: int) -> int:
    if require_integer("num_buckets", count) > MAX_BUCKETS:
        raise LmbucketError(
            f"{count:,} buckets are more than the limit of {MAX_BUCKETS:,}; "
            "a few dozen already leave little padding"
        )
    return int(count)


def checked_buckets(buckets: Iterable[int]) -> list[int]:
    """Returns a new list of the boundaries, ascending and each once."""
    if isinstance(buckets, str) or not isinstance(buckets, Iterable):
        raise LmbucketError(f"buckets must be a list of lengths such as [10, 20], not {buckets!r}")
    boundaries = sorted({require_integer("each of buckets", size) for size in buckets})
    checked_count(len(boundaries) or 1)
    return boundaries


def optimal_buckets(lengths: Iterable[int], num_buckets: int, *, batch_size: int = 1) -> list[int]:
    """Returns the at most `num_buckets` ascending boundaries that need the fewest slots.

    A bucket takes its boundary times its rows, which are rounded up to whole batches. The result
    is exact and does not depend on the order of `lengths`. A length of 0 counts as 1.
    """
    num_buckets = checked_count(num_buckets)
    batch_size = require_integer("batch_size", batch_size)
    sizes, counts = unique_counts(_checked_lengths(lengths))
    if int(sizes[-1]) * (int(counts.sum()) + batch_size) >= 2**61:
        raise LmbucketError(
            f"lengths up to {sizes[-1]} in batches of {batch_size} need more slots than 64 bits "
            "can count; check both"
        )
    # Entry j of these arrays is about the j shortest distinct lengths.
    sizes = np.append(0, sizes.astype(np.int64))
    below = np.append(0, np.cumsum(counts))
    search = _TopBucketSearch(sizes, below, batch_size)
    cost = sizes * ceil_div(below, batch_size)  # in one bucket; slots over batch_size
    cuts = []
    for _ in range(num_buckets - 1):
        lower, cut = search.add_bucket(cost)
        if np.array_equal(lower, cost):
            break
        cost = lower
        cuts.append(cut)
    tops = [len(sizes) - 1]
    for cut in reversed(cuts):
        tops.append(cut[tops[-1]])
    return sorted({int(sizes[top]) for top in tops if top})


def _checked_lengths(lengths: Iterable[int]) -> np.ndarray:
    if hasattr(lengths, "asnumpy"):  # an NDArray, which is float32 unless told otherwise
        array = lengths.asnumpy()
        if np.isfinite(array).all() and (array == np.floor(array)).all():
            array = array.astype(np.int64)
    else:
        array = lengths if isinstance(lengths, np.ndarray) else np.array(list(lengths))
    if not array.size:
        raise LmbucketError("lengths is empty; buckets need at least one sentence")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise LmbucketError(
            f"lengths must be a flat list of whole numbers, not {array.dtype} "
            f"of shape {array.shape}"
        )
    if array.min() < 0:
        raise LmbucketError(f"lengths[{array.argmin()}] is {array.min()}; none may be negative")
    return np.maximum(array, 1)


class _TopBucketSearch:
    """Finds, for every j at once, the i that minimises cost[i] + sizes[j] * batches(i, j).

    Rounding up to whole batches breaks the usual rule that the best i grows with j. The rule does
    hold among the j whose example counts leave the same remainder r by the batch size, because
    there batches(i, j) = below[j] // batch_size - (below[i] - r) // batch_size exactly. So each
    remainder gets a divide and conquer of its own, and all of them advance together in arrays.
    """

    def __init__(self, sizes: np.ndarray, below: np.ndarray, batch_size: int) -> None:
        whole, remainders = np.divmod(below, batch_size)
        self.tops = np.argsort(remainders, kind="stable")
        self.sizes = sizes[self.tops]
        self.whole = whole[self.tops]
        classes, firsts = np.unique(remainders[self.tops], return_index=True)
        stops = np.append(firsts[1:], len(below))
        cuts = []
        floors = []
        empty_places = []
        starts = [0]
        for remainder, first, stop in zip(classes, firsts, stops, strict=True):
            # Cost never falls as i grows, so of the i with the same batches only the first counts.
            if whole[-1] < len(below):
                marks = np.arange(remainder - batch_size, below[-1] + 1, batch_size)
                candidates = np.unique(np.searchsorted(below, marks))
            else:
                candidates = np.arange(len(below))
            cuts.append(candidates)
            floors.append((below[candidates] - remainder) // batch_size)
            empty_places.append(starts[-1] + np.searchsorted(candidates, self.tops[first:stop]))
            starts.append(starts[-1] + len(candidates))
        self.cuts = np.concatenate(cuts)
        self.floors = np.concatenate(floors)
        self.empty_places = np.concatenate(empty_places)  # where i = j: the new bucket stays empty
        bounds = np.array(starts)
        self.whole_ranges = (firsts, stops, bounds[:-1], bounds[1:] - 1)

    def add_bucket(self, cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns for every j the cost with one more bucket, and the i that gives it."""
        lower = np.empty_like(cost)
        best_cut = np.empty(len(cost), np.int32)
        cut_cost = cost[self.cuts]
        # Each range of tops, first to stop, has its best cuts between the places low and high.
        first, stop, low, high = self.whole_ranges
        while len(first):
            middle = (first + stop) // 2
            widths = np.minimum(high, self.empty_places[middle]) - low + 1
            starts = np.cumsum(widths) - widths
            places = np.arange(widths.sum()) + np.repeat(low - starts, widths)
            values = cut_cost[places] - self.floors[places] * np.repeat(self.sizes[middle], widths)
            minima = np.minimum.reduceat(values, starts)
            ties = np.flatnonzero(values == np.repeat(minima, widths))
            best = places[ties[np.searchsorted(ties, starts)]]
            lower[self.tops[middle]] = minima + self.sizes[middle] * self.whole[middle]
            best_cut[self.tops[middle]] = self.cuts[best]
            left, right = first < middle, middle + 1 < stop
            first = np.append(first[left], middle[right] + 1)
            stop = np.append(middle[left], stop[right])
            low, high = np.append(low[left], best[right]), np.append(best[left], high[right])
        return lower, best_cut
