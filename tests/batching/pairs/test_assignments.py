import pytest

from lmbucket import DocumentPairStream, LabelledPairStream, LmbucketError, TokenMasker
from tests.bert_support import TOKENIZER, store_of


def test_a_streams_setting_holds_even_after_a_batch_was_made(tmp_path):
    store = store_of(tmp_path)
    stream = DocumentPairStream(store, batch_size=4)
    stream.batch_at(0)
    stream.seed, stream.batch_size = 3, 5
    passed = DocumentPairStream(store, batch_size=5, seed=3)
    assert stream.batch_at(0)["inputs"].tolist() == passed.batch_at(0)["inputs"].tolist()


def test_an_assignment_that_cannot_work_is_named(tmp_path):
    (tmp_path / "a.tsv").write_text("query\tpassage\tlabel\nw0\tw1\t1\n")
    masker = TokenMasker.from_tokenizer(TOKENIZER)
    for owner, name, value, message in [
        (masker, "vocab_size", 9, "pass vocab_size"),
        (masker, "strategy", "whole_word", "continuation_ids"),
        (DocumentPairStream(store_of(tmp_path)), "max_length", 9, "pass max_length"),
        (LabelledPairStream(tmp_path / "a.tsv", TOKENIZER), "batch_size", 9, "pass batch_size"),
    ]:
        with pytest.raises(LmbucketError, match=message):
            setattr(owner, name, value)
