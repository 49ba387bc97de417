"""What code that was written for MXNet's own iterators reads, assigns and overrides."""

import codecs

import numpy as np
import pytest

import lmbucket
from lmbucket import BucketSentenceIter, DummyIter, LmbucketError, MultiTaskIter
from lmbucket.backend import mx

SENTENCES = [[1, 2], [3, 4, 5, 6], [7], [8, 9, 1]]


def made(kind=BucketSentenceIter, **options):
    return kind.from_sentences(SENTENCES, 2, [2, 4, 6], **options)


def test_the_buckets_arrays_and_the_plan():
    data = made()
    assert [own.tolist() for own in data.data] == [
        [[1, 2], [7, 0]],
        [[3, 4, 5, 6], [8, 9, 1, 0]],
        [],
    ]
    assert [data.buckets[n] for n in data.bucket_plan] == [batch.bucket_key for batch in data]


def test_first_states_can_be_set_and_batches_keep_their_own():
    data = made(init_states=[("h", (2, 3))])
    data.init_state_arrays = [mx.nd.ones((2, 3))]
    first = next(data)
    data.init_state_arrays[0][:] = 5
    assert [batch.data[1].asnumpy().max() for batch in (first, next(data))] == [1, 5]
    data.init_states = [("a", (2, 1)), ("b", (2, 1))]
    assert [each.name for each in data.provide_data] == data.peek().data_names == ["data", "a", "b"]
    with pytest.raises(LmbucketError, match="shapes of init_states"):
        data.init_state_arrays = [mx.nd.ones((2, 3))]


def test_a_batch_lists_its_names_and_layouts():
    batch = next(made(layout="NT"))
    assert (batch.label_names, batch.data_layouts) == (["softmax_label"], ["NT"])
    batch.data_names = ["words"]
    assert (batch.provide_data[0].name, batch.provide_data[0].dtype) == ("words", np.float32)


@pytest.mark.parametrize(
    "name", ["batch_size", "buckets", "time_major", "data_name", "invalid_label", "data", "rank"]
)
def test_an_assignment_that_could_not_act_says_what_to_pass(name):
    with pytest.raises(LmbucketError, match="to the constructor"):
        setattr(made(), name, 7)


def test_a_dummy_repeats_the_batch_that_it_is_given():
    dummy = DummyIter(real := made(), 2)
    dummy.the_batch = batch = list(real)[1]
    assert list(dummy) == [batch, batch] and dummy.real_iter is real


@pytest.mark.parametrize("kind", [BucketSentenceIter, MultiTaskIter])
def test_a_subclass_may_loop_over_its_base(kind):
    class Keys(kind):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch.bucket_key

    several = kind is MultiTaskIter
    data = Keys({"a": made()}, lmbucket.EvalBatchSampler()) if several else made(Keys)
    assert sorted(data) == sorted(data) == [2, 4]


def test_a_byte_order_mark_gets_a_notice(tmp_path, caplog):
    for mark in (b"", codecs.BOM_UTF8):
        (tmp_path / "text").write_bytes(mark + b"a b a")
        assert lmbucket.default_build_vocab(tmp_path / "text") == {" ": 0, "a": 1, "b": 2}
        assert ("byte-order mark" in caplog.text) == bool(mark)
