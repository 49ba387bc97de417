import json
import subprocess
import sys

import numpy as np
import pytest

from lmbucket.batching.pairs.documents import DocumentPairStream
from lmbucket.batching.pairs.labelled_stream import LabelledPairStream
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.errors import LmbucketError
from tests.bert_support import CLS, MASK, ROOT, SENTENCES, SEP, TOKENIZER, documents_text, store_of


def masked_stream(folder, **options):
    masker = TokenMasker.from_tokenizer(TOKENIZER)
    return DocumentPairStream(store_of(folder), masker, batch_size=8, **options)


def content(batch):
    return {name: array.tolist() for name, array in batch.arrays.items()}


def pairs(stream, epoch):
    """(sentence A, sentence B, label) for each row."""
    return [
        (ids[1] - 5, ids[length - 2] - 5, label)
        for batch in stream.epoch(epoch)
        for ids, length, label in zip(*map(batch.__getitem__, NAMES), strict=True)
        if length
    ]


NAMES = ("inputs", "lengths", "pair_labels")


def test_positives_follow_and_negatives_come_from_every_other_document(tmp_path):
    stream = DocumentPairStream(store_of(tmp_path), batch_size=4)
    epochs = [sorted(pairs(stream, epoch)) for epoch in range(40)]
    assert epochs[0] != epochs[1]
    for rows in epochs:
        assert [a for a, _, _ in rows] == [a for a in range(30) if (a + 1) % SENTENCES]
        for a, b, label in rows:
            assert a // SENTENCES != b // SENTENCES if label else b == a + 1
    every = np.concatenate(epochs)
    assert every[:, 2].mean() == pytest.approx(0.5, abs=0.05)
    assert set(every[every[:, 2] == 1, 1]) == set(range(30))


def test_sentence_order_pairs_are_neighbours_either_way_round(tmp_path):
    rows = pairs(DocumentPairStream(store_of(tmp_path), pairing="order"), 0)
    assert {(b - a, label) for a, b, label in rows} == {(1, 0), (-1, 1)}


def test_a_lone_document_draws_negatives_from_afar_and_says_so(tmp_path, caplog):
    stream = DocumentPairStream(store_of(tmp_path, documents_text().replace("\n\n", "\n")))
    assert "one document" in caplog.text
    assert min(abs(a - b) for n in range(9) for a, b, label in pairs(stream, n) if label) > 10


@pytest.mark.parametrize("text", ["w0\nw1\n", "w0\n\nw1\n\nw2\n"])
def test_text_without_pairs_is_an_error(tmp_path, text):
    with pytest.raises(LmbucketError, match="too short for sentence pairs"):
        DocumentPairStream(store_of(tmp_path, text))


@pytest.mark.parametrize("side_sentences", [1, 4])
def test_single_passages_serve_every_token_once_however_long(tmp_path, side_sentences):
    store = store_of(tmp_path)
    stream = DocumentPairStream(store, pairing="none", max_length=7, side_sentences=side_sentences)
    served = np.concatenate([batch["inputs"].ravel() for batch in stream.epoch()])
    assert sorted(served[served > MASK]) == sorted(store.tokens)


def test_batches_are_bucketed_framed_and_filled_with_zeros(tmp_path):
    stream = DocumentPairStream(store_of(tmp_path), batch_size=4, max_length=18)
    batches = list(stream.epoch())
    assert len(batches) == len(stream) == 7 and sum(batch.pad for batch in batches) == 3
    assert stream.summary()["truncated"] > 0 and len({b.bucket_key for b in batches}) > 1
    for batch in batches:
        assert batch["inputs"].shape[1] == batch.bucket_key <= 18
        assert 0 <= batch.bucket_key - batch["lengths"].max() < 4
        assert not any(array[batch.index < 0].any() for array in batch.arrays.values())
        for row in np.flatnonzero(batch.index >= 0):
            ids = batch["inputs"][row, : batch["lengths"][row]].tolist()
            first = ids.index(SEP) + 1
            assert (ids[0], ids[-1], ids.count(SEP)) == (CLS, SEP, 2)
            assert np.flatnonzero(batch["segments"][row]).tolist() == list(range(first, len(ids)))


def test_masked_labels_restore_the_unmasked_batch(tmp_path):
    plain = DocumentPairStream(store_of(tmp_path), batch_size=8)
    for batch, clear in zip(masked_stream(tmp_path).epoch(1), plain.epoch(1), strict=True):
        rows, slots = np.nonzero(batch["masked_weights"])
        inputs = batch["inputs"].copy()
        inputs[rows, batch["masked_positions"][rows, slots]] = batch["masked_labels"][rows, slots]
        assert (inputs == clear["inputs"]).all() and set(rows) == set(range(8 - batch.pad))


def test_masks_are_fresh_each_epoch_and_fixed_for_validation(tmp_path):
    def masks(stream, epoch):
        return {
            row: tuple(places[weights > 0])
            for batch in stream.epoch(epoch)
            for row, places, weights in zip(
                batch.index, batch["masked_positions"], batch["masked_weights"], strict=True
            )
        }

    training = masked_stream(tmp_path, pairing="none")
    assert masks(training, 0) != masks(training, 1)
    validation = masked_stream(tmp_path, shuffle=False)
    assert list(map(content, validation.epoch(0))) == list(map(content, validation.epoch(3)))


RESUME = """
import json, pathlib, sys
from lmbucket.batching.pairs.documents import DocumentPairStream
from lmbucket.batching.pairs.masking import TokenMasker
from tests.bert_support import TOKENIZER, store_of
store = store_of(pathlib.Path(sys.argv[1]))
for state in json.load(sys.stdin):
    stream = DocumentPairStream(store, TokenMasker.from_tokenizer(TOKENIZER), batch_size=8)
    stream.load_state_dict(state)
    assert stream.state_dict() == state
    rest = map(stream.batch_at, range(stream.position, stream.epoch_start(3)))
    print(json.dumps([{name: a.tolist() for name, a in batch.arrays.items()} for batch in rest]))
"""


def test_a_new_process_resumes_from_every_batch_of_three_epochs(tmp_path):
    stream, states, unbroken = masked_stream(tmp_path), [], []
    for position in range(stream.epoch_start(3)):
        unbroken.append(content(stream.batch_at(position)))
        stream.position = position + 1
        states.append(stream.state_dict())
    command = [sys.executable, "-c", RESUME, tmp_path]
    output = subprocess.check_output(command, input=json.dumps(states), text=True, cwd=ROOT)
    rests = [json.loads(line) for line in output.splitlines()]
    assert rests == [unbroken[stop + 1 :] for stop in range(len(unbroken))]


def test_changed_masking_is_refused_by_name(tmp_path):
    masker = TokenMasker.from_tokenizer(TOKENIZER, probability=0.3)
    other = DocumentPairStream(store_of(tmp_path), masker, batch_size=8)
    with pytest.raises(LmbucketError, match=r"masking\.probability was 0\.15"):
        other.load_state_dict(masked_stream(tmp_path).state_dict())


HEADER = "query\tpassage\tlabel\n"


@pytest.fixture
def partitions(tmp_path):
    (tmp_path / "a.tsv").write_text(HEADER + "".join(f"w{n}\tw9\t1\n" for n in range(7)))
    (tmp_path / "b.csv").write_text("query,passage,label\nw7,w9,0\nw8,w9,1\nw9,w9,0\n")
    (tmp_path / "c.jsonl").write_text('{"query": "w10", "passage": "w9", "label": 0.5}\n')
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    return tmp_path


def queries(batches):
    return sorted(int(token) - 5 for b in batches for token in b["inputs"][b.index >= 0, 1])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_partitions_rotate_by_epoch_and_ranks_count_each_row_once(partitions, ranks):
    stream = LabelledPairStream(partitions, TOKENIZER, batch_size=3)
    served = [
        queries(batch.shard(rank, ranks) for batch in stream.epoch(epoch) for rank in range(ranks))
        for epoch in range(5)
    ]
    assert served == ([list(range(7)), [7, 8, 9], [10]] * 2)[:5]
    assert [stream.epoch_of(position) for position in range(9)] == [0, 0, 0, 1, 2, 3, 3, 3, 4]


def test_validation_serves_all_partitions(partitions):
    stream = LabelledPairStream(partitions, TOKENIZER, batch_size=3, shuffle=False)
    assert queries(stream.epoch(1)) == list(range(11))


def test_an_edited_partition_is_noticed(partitions):
    stream = LabelledPairStream(partitions, TOKENIZER)
    (partitions / "c.jsonl").write_text('{"query": "w10", "passage": "w8", "label": 0.5}\n')
    with pytest.raises(LmbucketError, match=r"c\.jsonl changed during the run"):
        stream.batch_at(2)
    with pytest.raises(LmbucketError, match=r"partitions\.3\.content"):
        LabelledPairStream(partitions, TOKENIZER).load_state_dict(stream.state_dict())


@pytest.mark.parametrize("row", ["w1\tw2\t3", "w1\tw2\tyes please", "w1\tw2"])
def test_a_bad_row_of_a_later_partition_is_named_at_once(partitions, row):
    (partitions / "d.tsv").write_text(f"{HEADER}{row}\n")
    with pytest.raises(LmbucketError, match=r"d\.tsv\D+2"):
        LabelledPairStream(partitions, TOKENIZER)
