from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmbucket.batching.buckets import MAX_BUCKETS, optimal_buckets
from lmbucket.errors import LmbucketError


def slots(lengths, buckets, batch_size=1):
    rows = np.bincount(np.searchsorted(buckets, lengths), minlength=len(buckets))
    return int((-(-rows // batch_size) * batch_size) @ buckets)


def fewest_slots_by_quadratic_search(lengths, num_buckets, batch_size):
    sizes, counts = np.unique(lengths, return_counts=True)
    sizes, below = np.append(0, sizes), np.append(0, counts.cumsum())
    rows = below[None, :] - below[:, None]
    bucket = np.where(rows < 0, np.inf, np.ceil(rows / batch_size) * batch_size * sizes)
    best = bucket[0]
    for _ in range(num_buckets - 1):
        best = (best[:, None] + bucket).min(axis=0)
    return best[-1]


@settings(max_examples=200)
@given(st.lists(st.integers(1, 10), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 9))
def test_no_choice_of_boundaries_needs_fewer_slots(lengths, num_buckets, batch_size):
    found = optimal_buckets(lengths, num_buckets, batch_size=batch_size)
    top = max(lengths)
    choices = [[*rest, top] for n in range(num_buckets) for rest in combinations(range(1, top), n)]
    assert found in choices
    assert slots(lengths, found, batch_size) == min(slots(lengths, c, batch_size) for c in choices)
    assert optimal_buckets(lengths[::-1], num_buckets, batch_size=batch_size) == found


@pytest.mark.parametrize("batch_size", [1, 2, 7, 32, 500, 10_000])
@pytest.mark.parametrize("count", [300, 20_000])
def test_hundreds_of_lengths_match_the_quadratic_search(batch_size, count):
    lengths = np.random.default_rng(batch_size).lognormal(4, 0.8, count).astype(int) + 1
    for num_buckets in (2, 9, 40):
        found = optimal_buckets(lengths, num_buckets, batch_size=batch_size)
        assert len(found) <= num_buckets
        assert slots(lengths, found, batch_size) == fewest_slots_by_quadratic_search(
            lengths, num_buckets, batch_size
        )


def test_a_hundred_thousand_distinct_lengths():
    # With one sentence of each length, equal parts are best.
    assert optimal_buckets(range(1, 100_001), 4, batch_size=8) == [25_000, 50_000, 75_000, 100_000]


def test_penn_treebank(corpora):
    lines = (corpora / "ptb.train.txt").read_text().splitlines()
    lengths = [len(line.split()) + 1 for line in lines]
    six, eight = optimal_buckets(lengths, 6), optimal_buckets(lengths, 8)
    assert (six, slots(lengths, six)) == ([14, 21, 27, 34, 46, 83], 1_099_400)
    assert (eight, slots(lengths, eight)) == ([12, 17, 22, 27, 32, 40, 52, 83], 1_048_432)


def test_filler_rows_make_a_bucket_not_worth_having():
    assert optimal_buckets([2, 3, 9], 3) == [2, 3, 9]
    assert optimal_buckets([2, 3, 9], 3, batch_size=8) == [9]


def test_narrow_integer_types_do_not_overflow():
    lengths = np.repeat(np.array([0, 100, 250], np.uint8), 300)
    assert optimal_buckets(lengths, 2) == [100, 250]
    assert optimal_buckets(lengths.astype(np.uint64), 3) == [1, 100, 250]


@pytest.mark.parametrize(
    ("lengths", "num_buckets", "message"),
    [
        ([], 2, "empty"),
        ([3, -1], 2, r"lengths\[1\] is -1"),
        ([1.5], 2, "whole numbers"),
        ([[1, 2], [3, 4]], 2, "flat list"),
        ([3], 0, "num_buckets"),
        ([3], MAX_BUCKETS + 1, "limit of 1,024"),
        ([2**62, 1], 2, "64 bits"),
    ],
)
def test_bad_input(lengths, num_buckets, message):
    with pytest.raises(LmbucketError, match=message):
        optimal_buckets(lengths, num_buckets)
