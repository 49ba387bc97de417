"""Labels and targets of the caller's own, and full batches."""

from itertools import product

import numpy as np
import pytest

from lmbucket import BucketSentenceIter, LmbucketError

from_sentences = BucketSentenceIter.from_sentences
RNG = np.random.default_rng(0)
SOURCES, TARGETS = (
    [RNG.integers(1, 50, RNG.integers(1, 12)).tolist() for _ in range(53)] for _ in "st"
)


def rows(data):
    """Each real row's sentence, its arrays and its number of real labels."""
    for batch in data:
        arrays = [array.asnumpy().T.tolist() for array in batch.data + batch.label]
        assert [d.shape for d in batch.provide_data] == [array.shape for array in batch.data]
        for number, length, *own in zip(batch.index, batch.lengths, *arrays, strict=True):
            assert (number >= 0) or not length
            if number >= 0:
                yield number, length, *own


def test_each_tag_stays_with_its_token_even_in_a_split_sentence():
    tags = [[word - 25 for word in ids] for ids in SOURCES]
    data, found = from_sentences(SOURCES, 4, [3, 5], labels=tags, invalid_label=-99), []
    for _, length, ids, labels in rows(data):
        assert labels == [word - 25 for word in ids[:length]] + [-99] * (len(ids) - length)
        found += ids[:length]
    assert sorted(found) == sorted(np.concatenate(SOURCES))
    assert data.summary()["tokens"] == len(found) and data.summary()["split"]


def test_each_sentence_comes_once_with_its_label_and_its_length():
    data = from_sentences(SOURCES, 4, labels=np.arange(53) / 2, with_lengths=True, num_buckets=3)
    found = sorted((n, ids[: int(size)], label) for n, _, ids, size, label in rows(data))
    assert found == [(n, ids, n / 2) for n, ids in enumerate(SOURCES)]
    assert [each.name for each in data.provide_data] == ["data", "data_length"]
    assert (data.provide_label[0].shape, data.summary()["tokens"]) == ((4,), 53)


@pytest.mark.parametrize("buckets", [None, [(4, 11), (11, 4), (4, 4), 11]])
def test_pairs_go_into_the_smallest_bucket_that_fits_both(buckets):
    data, seen = from_sentences(SOURCES, 4, buckets, targets=TARGETS, with_lengths=True), []
    for number, length, source, target, *sizes, labels in rows(data):
        own = SOURCES[number], TARGETS[number]
        fitting = [key for key in data.buckets if key[0] >= sizes[0] and key[1] >= sizes[1]]
        assert len(source) + len(target) == min(map(sum, fitting))
        assert (source[: int(sizes[0])], target[: int(sizes[1])]) == own
        assert labels == own[1][1:] + [0] * (len(labels) - length)
        seen.append(number)
    assert sorted(seen) == list(range(53)) and data.default_bucket_key == (11, 11)
    assert data.summary()["tokens"] == sum(map(len, TARGETS)) - 53
    assert data.summary()["slots"] == sum(4 * sum(batch.bucket_key) for batch in data) < 56 * 22


def test_a_pair_with_an_empty_side_is_skipped_and_counted():
    sources, targets = [[], [4, 2], [5] * 9, [7], [3] * 9], [[1, 2], [1, 8, 2], [], [1, 2], [1, 2]]
    data = from_sentences(sources, 2, [(2, 3)], targets=targets, overlong="drop")
    assert sorted((row[0], row[2], row[3]) for row in rows(data)) == [
        (1, [4, 2], [1, 8, 2]),
        (3, [7, 0], [1, 2, 0]),
    ]
    counts = {"sentences": 5, "used": 2, "empty": 2, "dropped": 1, "tokens": 3}
    assert {name: data.summary()[name] for name in counts} == counts
    assert from_sentences(sources[:4], 2, [(2, 3)], targets=targets[:4]).summary()["empty"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1]}, "2 sentences and 1 entries"),
        ({"labels": [[1, 2], [1, 2]]}, "sentence 2 has 3 tokens and labels of shape \\(2,\\)"),
        ({"labels": [1, [1, 2, 3]]}, "sentence 2 .* one label"),
        ({"labels": ["good", "bad"]}, "finite numbers"),
        ({"labels": [1, np.nan]}, "finite numbers"),
        ({"labels": [0, 1], "buckets": [2]}, "sentence 2 has 3.*'drop'"),
        ({"targets": [[1]]}, "2 sentences and 1 targets"),
        ({"targets": [[], []]}, "every pair has an empty side"),
        ({"targets": [[1], [1, 2]], "buckets": [(3, 1)]}, "sentence 2 has \\[3, 2\\]"),
        ({"targets": [[1], [2]], "labels": [1, 2]}, "not both"),
        ({"last_batch": "discard"}, "would leave nothing"),
        ({"last_batch": "keep"}, "choose from: pad, discard"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(LmbucketError, match=message):
        from_sentences([[1, 2], [1, 2, 3]], 4, **options)


@pytest.mark.parametrize(
    ("options", "epochs"), list(product([{}, {"labels": SOURCES}, {"targets": TARGETS}], [0, 1]))
)
def test_discarding_gives_full_batches_and_counts_what_each_epoch_leaves_out(options, epochs):
    whole = from_sentences(SOURCES, 4, [5, 11], **options).summary()
    data = from_sentences(SOURCES, 4, [5, 11], last_batch="discard", **options)
    for _ in range(epochs):
        list(data)
    summary, batches = data.summary(), list(data)
    assert not any(batch.pad for batch in batches) and len(batches) == len(data)
    assert summary["discarded"] == summary["dropped"] == 53 - 4 * len(batches) > 0
    assert summary["tokens"] == sum(batch.lengths.sum() for batch in batches)
    assert summary["tokens"] + summary["dropped_tokens"] == whole["tokens"]
