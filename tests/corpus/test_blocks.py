import numpy as np
import pytest

from lmbucket.batching.language.sentences import BucketOptions, SentenceStream
from lmbucket.corpus.blocks import BLOCK, unique_counts
from lmbucket.corpus.store import Store


def test_distinct_values_are_counted_across_blocks():
    values = np.random.default_rng(0).geometric(0.01, 2 * BLOCK + 5)
    np.testing.assert_array_equal(unique_counts(values), np.unique(values, return_counts=True))


@pytest.mark.parametrize("sentences", [5, 32, 77])
def test_a_store_of_many_sentences_gives_the_same_batches(sentences, monkeypatch):
    generator = np.random.default_rng(sentences)
    rows = [generator.integers(1, 50, size) for size in generator.integers(0, 20, sentences)]

    def batches():
        stream = SentenceStream(
            Store.from_sentences(rows), BucketOptions(batch_size=4, buckets=[9])
        )
        return [stream.batch_at(n).arrays["labels"].tolist() for n in range(len(stream))]

    expected = batches()
    monkeypatch.setattr("lmbucket.batching.language.rows._MANY_SENTENCES", 0)
    assert batches() == expected
