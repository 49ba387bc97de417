"""Several inputs for one label, several labels a row, and no labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket import BucketSentenceIter, LmbucketError

from_sentences = BucketSentenceIter.from_sentences
PAD = -7


def drawn_sentences(generator, count, longest=12):
    return [
        generator.integers(1, 50, generator.integers(1, longest)).tolist() for _ in range(count)
    ]


def by_rows(batch):
    """A batch's arrays by name as lists of rows, going by what its descriptions say."""
    named = {}
    descriptions = batch.provide_data + batch.provide_label
    for description, array in zip(descriptions, batch.data + batch.label, strict=True):
        assert description.shape == array.shape
        rows = np.moveaxis(array.asnumpy(), description.layout.index("N"), 0)
        named[description.name] = rows.tolist()
    return named


def padded(values, width, fill=PAD):
    return [*values, *[fill] * (width - len(values))]


@given(
    seed=st.integers(0, 2**20),
    labelling=st.sampled_from(["sentence", "token", "width", "none", "next"]),
    names=st.lists(st.sampled_from(["hypothesis", "types", "topic"]), unique=True),
    layout=st.sampled_from(["TN", "NT"]),
    dtype=st.sampled_from([None, "float32"]),
    world_size=st.sampled_from([1, 3]),
)
def test_each_row_holds_its_own_example(seed, labelling, names, layout, dtype, world_size):
    generator = np.random.default_rng(seed)
    count = int(generator.integers(1, 30))
    sentences = drawn_sentences(generator, count)
    available = {name: drawn_sentences(generator, count) for name in ("hypothesis", "topic")}
    available["types"] = [[word % 3 for word in ids] for ids in sentences]
    separate = [name for name in names if name != "types"]
    labels = {
        "sentence": generator.integers(5, size=count).tolist(),
        "token": [[word if word % 2 else -100 for word in ids] for ids in sentences],
        "width": (generator.integers(9, size=(count, 3)) / 4).tolist(),
        "none": False,
        "next": None,
    }[labelling]

    def expected_row(number, widths):
        """What an example's row holds, or a filler row if `number` is -1."""

        def of(sequences):
            return sequences[number] if number >= 0 else []

        ids, width = of(sentences), widths["data"]
        row = {"data": padded(ids, width)}
        for name in names:
            fill = 0 if name == "types" else PAD
            row[name] = padded(of(available[name]), widths.get(name, width), fill)
        row["data_length"] = max(1, len(ids))
        row |= {f"{name}_length": max(1, len(of(available[name]))) for name in separate}
        if labelling == "none":
            return row, len(ids)
        if labelling == "sentence":
            return row | {"softmax_label": labels[number] if ids else PAD}, int(bool(ids))
        real = ids[1:] if labelling == "next" else of(labels)
        row["softmax_label"] = padded(real, 3 if labelling == "width" else width)
        return row, len(real)

    seen, counted = [], 0
    for rank in range(world_size):
        data = from_sentences(
            sentences,
            4,
            labels=labels,
            label_width=3 if labelling == "width" else None,
            inputs={name: available[name] for name in names},
            aligned=[name for name in names if name == "types"],
            with_lengths=True,
            invalid_label=PAD,
            **{"layout": layout, "dtype": dtype, "rank": rank, "world_size": world_size},
        )
        for batch in data:
            key = batch.bucket_key if separate else (batch.bucket_key,)
            widths, served = dict(zip(["data", *separate], key, strict=True)), by_rows(batch)
            assert list(served) == [d.name for d in data.provide_data + data.provide_label]
            assert {array.dtype for array in batch.data[: 1 + len(names)]} == {data.dtype.type}
            for place, number in enumerate(batch.index):
                row, length = expected_row(number, widths)
                assert [(name, rows[place]) for name, rows in served.items()] == list(row.items())
                assert batch.lengths[place] == length
            seen += [number for number in batch.index if number >= 0]
            counted += batch.lengths.sum()
    assert sorted(seen) == list(range(count))
    assert data.summary()["tokens"] == counted and not data.summary()["dropped_tokens"]


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_label_rows_are_batch_major_and_no_labels_are_an_empty_list(layout):
    spans = from_sentences(
        [[1, 2], [3, 4]], 3, labels=[[0, 1], [1, 1]], label_width=2, layout=layout
    )
    assert [(d.shape, d.layout) for d in spans.provide_label] == [((3, 2), "NC")]
    unlabelled = from_sentences([[1], [3, 4]], 3, labels=False, layout=layout)
    batch = next(unlabelled)
    assert batch.label == batch.provide_label == unlabelled.provide_label == []


def test_an_aligned_input_is_split_with_its_sentence():
    sentences = drawn_sentences(np.random.default_rng(0), 40)
    shifted = [[word + 100 for word in ids] for ids in sentences]
    data = from_sentences(
        sentences, 4, [3, 5], labels=sentences, inputs={"shape": shifted}, aligned=["shape"]
    )
    for batch in data:
        ids, shapes = (array.asnumpy() for array in batch.data)
        np.testing.assert_array_equal(shapes, np.where(ids > 0, ids + 100, 0))
    assert data.summary()["split"]


def test_lengths_that_agree_by_chance_change_nothing_but_the_widths(caplog):
    sentences = drawn_sentences(np.random.default_rng(1), 60)

    def made(hypotheses, **options):
        inputs = {"hypothesis": hypotheses}
        return from_sentences(
            sentences, 4, labels=False, inputs=inputs, with_lengths=True, **options
        )

    differing, agreeing = made(sentences[::-1]), made(sentences, aligned=[])
    assert [d.name for d in differing.provide_data] == [d.name for d in agreeing.provide_data]
    assert all(width == other for width, other in agreeing.buckets) and not caplog.text
    made(sentences)
    assert "Pass aligned=['hypothesis']" in caplog.text


def test_a_short_input_is_not_padded_to_a_long_sentence():
    generator = np.random.default_rng(2)
    passages, queries = drawn_sentences(generator, 400, 60), drawn_sentences(generator, 400, 6)
    data = from_sentences(passages, 4, labels=False, inputs={"query": queries})
    slots = sum(array.size for batch in data for array in batch.data)
    assert data.default_bucket_key == (max(map(len, passages)), 5)
    assert slots == data.summary()["slots"] < 1.15 * sum(map(len, passages + queries))


def test_dropped_examples_keep_the_numbers_of_the_rest():
    inputs = {"second": [[1], [1] * 9, [2], [3]]}
    data = from_sentences(
        [[1] * 9, [2], [3], [4]], 2, [4], labels=[0, 1, 2, 3], inputs=inputs, overlong="drop"
    )
    (batch,) = data
    assert sorted(batch.index) == [2, 3] and batch.label[0].asnumpy().tolist() == [*batch.index]
    assert (data.summary()["dropped"], data.summary()["dropped_tokens"]) == (2, 2)


def test_a_state_is_refused_by_other_inputs_or_labels():
    ids, other = [[1, 2], [3, 4]], [[1, 2], [3, 5]]
    settings = [
        {},
        {"labels": False},
        {"labels": ids},
        {"labels": ids, "label_width": 2},
        {"inputs": {"a": ids}},
        {"inputs": {"a": other}},
        {"inputs": {"a": ids}, "aligned": ["a"]},
        {"inputs": {"a": ids, "b": other}},
        {"inputs": {"b": other, "a": ids}},
    ]
    for saver in settings:
        state = from_sentences(ids, 2, **saver).state_dict()
        for loader in (options for options in settings if options is not saver):
            with pytest.raises(LmbucketError, match="cannot resume"):
                from_sentences(ids, 2, **loader).load_state_dict(state)


TWO = {"more": [[1], [2]]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [[1, 0, 0, 1]] * 2}, "sentence 1 has 2 tokens .* label_width=k"),
        ({"labels": [[1, 2], [1]], "label_width": 2}, r"sentence 2 .*\(1,\).* list of 2 labels"),
        ({"labels": [1, 2], "label_width": 1}, "list of 1 labels"),
        ({"labels": [1, 2], "label_width": 0}, "label_width must be a whole number"),
        ({"labels": [[1], [2]], "label_width": 1, "buckets": [2]}, "sentence 2 has 3.*'drop'"),
        ({"label_width": 2}, "give labels too"),
        ({"label_width": 2, "labels": False}, "give labels too"),
        ({"labels": True}, "or False for none"),
        ({"labels": False, "buckets": [2]}, "sentence 2 has 3.*'drop'"),
        ({"labels": False, "label_name": "tag"}, "leave out label_name"),
        ({"labels": False, "targets": [[1], [2]]}, "not both"),
        ({"inputs": TWO, "targets": [[1], [2]]}, "not with targets"),
        ({"target_name": "french"}, "there are none"),
        ({"inputs": [[1], [2]]}, "must be a dict"),
        ({"inputs": {"more": None}}, "a list for each sentence"),
        ({"inputs": {"more": [[1]]}}, r"2 sentences and 1 entries in inputs\['more'\]"),
        ({"inputs": {"more": [[1], [0.5]]}}, r"inputs\['more'\]: .*whole-number"),
        ({"inputs": {"more": [[1], []]}}, "example 2 has an empty more"),
        ({"inputs": {"more": [[1], [1] * 4]}, "buckets": [3]}, r"sentence 2 has \[3, 4\]"),
        ({"inputs": TWO, "buckets": [(3, 3, 3)]}, r"\(sentence length, more length\)"),
        ({"inputs": TWO, "aligned": ["more"]}, "sentence 1 has 2 tokens and 1 ids"),
        ({"inputs": TWO, "aligned": ["mor"]}, "did you mean 'more'"),
        ({"inputs": TWO, "aligned": "more"}, "a list of names"),
        ({"aligned": ["more"]}, "there are none"),
        ({"inputs": {"data_length": [[1], [2]]}, "with_lengths": True}, "one name"),
        ({"with_lengths": True}, "use batch.lengths"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(LmbucketError, match=message):
        from_sentences([[1, 2], [1, 2, 3]], 4, **options)


def test_an_empty_sentence_is_not_passed_over_in_prediction():
    with pytest.raises(LmbucketError, match="sentence 2 is empty"):
        from_sentences([[1], []], 4, labels=False)
