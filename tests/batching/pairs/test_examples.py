from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.batching.pairs.example_streams import ExampleStream
from lmbucket.batching.pairs.examples import LabelledText, TextExamples, WordExamples
from lmbucket.batching.pairs.word_windows import word_windows
from lmbucket.text.conll import Sentence
from lmbucket.text.lines import Line
from tests.bert_support import CLS, SEP, TOKENIZER, UNK


@given(st.lists(st.integers(1, 9), max_size=40), st.integers(5, 20))
def test_windows_fit_and_hold_each_word_once(sizes, max_length):
    words = [[number] * size for number, size in enumerate(sizes)]
    windows = list(word_windows(words, max_length))
    assert all(0 < len(window.ids) <= max_length - 2 for window in windows)
    assert [window.ids[at - 1] for window in windows for at in window.firsts] == list(
        range(len(sizes))
    )
    whole = [piece for word in words for piece in word[: max_length - 2]]
    assert [piece for window in windows for piece in window.ids] == whole
    assert len(windows) == 1 or not 0 < len(whole) <= max_length - 2


def test_the_last_word_is_not_left_alone():
    assert [len(window.ids) for window in word_windows([[5]] * 11, 12)] == [6, 5]


def test_a_words_first_piece_carries_its_tag():
    sentence = Sentence(["w1 w2", "", "w3"], ["b", "a", "b"], Line("", Path(), 1))
    examples = WordExamples([sentence], TOKENIZER, 8)
    batch = ExampleStream(examples, "h", "ab", TOKENIZER, batch_size=1, max_length=8).batch_at(0)
    assert batch["inputs"][0, :6].tolist() == [CLS, 6, 7, UNK, 8, SEP]
    assert np.flatnonzero(batch["tagged"]).tolist() == [1, 3, 4]
    assert batch["tags"][batch["tagged"] > 0].tolist() == [1, 0, 1]


def test_texts_and_pairs_share_a_batch_and_are_cut_to_fit():
    rows = [LabelledText("w1 " * 9, None, "b", ""), LabelledText("w2", "w3 " * 9, "a", "")]
    examples = TextExamples(rows, TOKENIZER, 7, separators=2)
    options = {"batch_size": 2, "max_length": 7, "shuffle": False}
    batch = ExampleStream(examples, "h", "ab", TOKENIZER, **options).batch_at(0)
    assert batch["inputs"].tolist() == [[CLS, 6, 6, 6, 6, 6, SEP], [CLS, 7, SEP, SEP, 8, 8, SEP]]
    assert (batch["pair_labels"].tolist(), examples.truncated) == ([1, 0], 2)
