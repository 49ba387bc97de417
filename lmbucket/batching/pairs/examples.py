"""A file's examples for classifying or tagging, encoded, with their labels by name."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import chunked

from lmbucket.batching.pairs.framing import Sides, fit_sides, framed_length
from lmbucket.batching.pairs.word_windows import word_windows
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.text.conll import Sentence
from lmbucket.tokenization.special_tokens import SpecialTokens
from lmbucket.tokenization.tagged_words import word_pieces
from lmbucket.tokenization.tokenizer import Tokenizer

MAX_LABELS = 100_000
_AT_A_TIME = 1024
_MOST_LISTED = 30


class LabelledText(NamedTuple):
    text: str
    text_b: str | None
    label: str
    place: str


class Examples:
    """Rows of ids, and the labels of all rows in turn. `digest` changes if any of them does."""

    def __init__(self, separators: int) -> None:
        self.separators = separators
        self.truncated = 0
        self.first_places: dict[str, str] = {}  # of each label
        self.is_pair = array("b")
        self._tokens = array("i")
        self._bounds = array("q", [0])
        self._numbers: dict[str, int] = {}  # of the labels, in the order that they came
        self._labels = array("i")

    def _add_row(self, sides: Sides) -> None:
        self.is_pair.append(sides[1] is not None)
        for side in sides:
            self._tokens.extend(() if side is None else side)
            self._bounds.append(len(self._tokens))

    def _add_label(self, label: str, place: str) -> None:
        if label not in self._numbers:
            if len(self._numbers) == MAX_LABELS:
                raise LmbucketError(
                    f"{place}: over the limit of {MAX_LABELS:,} labels; check their column"
                )
            self._numbers[label] = len(self._numbers)
            self.first_places[label] = place
        self._labels.append(self._numbers[label])

    def __getitem__(self, row: int) -> Sides:
        start, middle, end = self._bounds[2 * row : 2 * row + 3]
        return self._tokens[start:middle], self._tokens[middle:end] if self.is_pair[row] else None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds[::2]) + 2 + self.separators * np.asarray(self.is_pair, int)

    @property
    def label_counts(self) -> dict[str, int]:
        counts = Counter(self._labels)
        return {label: counts[self._numbers[label]] for label in sorted(self._numbers)}

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(list(self._numbers)).encode())
        for values in self._arrays():
            digest.update(values)
        return digest.hexdigest()[:16]

    def _arrays(self) -> list[array]:
        return [self._tokens, self._bounds, self.is_pair, self._labels]

    def numbered(self, labels: Sequence[str]) -> np.ndarray:
        """Returns each example's place among a head's `labels`, which must hold them all."""
        numbers = {label: number for number, label in enumerate(labels)}
        for label, place in self.first_places.items():
            if label not in numbers:
                problem = unknown_choice("label", label[:60], labels[:_MOST_LISTED])
                raise LmbucketError(
                    f"{place}: training never saw this label. Mend it, or add examples of it to "
                    f"the training data: {problem}"
                )
        return np.array([numbers[label] for label in self._numbers], np.int32)[self._labels]


class TextExamples(Examples):
    """A row and a label for each text or pair. One that is too long loses its end."""

    def __init__(
        self, texts: Iterable[LabelledText], tokenizer: Tokenizer, max_length: int, separators: int
    ) -> None:
        super().__init__(separators)
        self.first_place: dict[bool, str] = {}  # of a pair, and of a single text
        sep = SpecialTokens.of(tokenizer, ("cls", "sep")).sep
        for chunk in chunked(texts, _AT_A_TIME):
            encoded = encode_sides([(row.text, row.text_b) for row in chunk], tokenizer)
            for row, sides in zip(chunk, encoded, strict=True):
                self.truncated += framed_length(sides, separators) > max_length
                self._add_row(fit_sides(sides, max_length, sep, separators))
                self._add_label(row.label, row.place)
                self.first_place.setdefault(sides[1] is not None, row.place)

    @property
    def are_pairs(self) -> bool | None:
        """None if some are and some are not."""
        return next(iter(self.first_place)) if len(self.first_place) == 1 else None


def encode_sides(texts: Sequence[tuple[str, str | None]], tokenizer: Tokenizer) -> list[Sides]:
    """Encodes texts and pairs. A second text that is empty counts as none."""
    firsts = tokenizer.encode_batch(first for first, _ in texts)
    seconds = iter(tokenizer.encode_batch(second for _, second in texts if second))
    return [
        (ids, next(seconds) if second else None)
        for ids, (_, second) in zip(firsts, texts, strict=True)
    ]


class WordExamples(Examples):
    """A row for each window of each sentence, and a label for each word.

    Words are numbered through the file. A row's run from `first_words[row]` to the next row's.
    """

    def __init__(
        self, sentences: Iterable[Sentence], tokenizer: Tokenizer, max_length: int
    ) -> None:
        super().__init__(separators=1)
        self.first_words = array("q", [0])
        self.first_pieces = array("i")  # each word's place in its row
        self.opens_sentence = array("b")  # for each row
        for chunk in chunked(sentences, _AT_A_TIME):
            encoded = word_pieces([sentence.words for sentence in chunk], tokenizer)
            for sentence, words in zip(chunk, encoded, strict=True):
                self.truncated += any(len(pieces) > max_length - 2 for pieces in words)
                for number, window in enumerate(word_windows(words, max_length)):
                    self._add_row((window.ids, None))
                    self.opens_sentence.append(number == 0)
                    self.first_pieces.extend(window.firsts)
                    self.first_words.append(len(self.first_pieces))
                place = sentence.source.place
                for tag in sentence.tags:
                    self._add_label(tag, place)

    def _arrays(self) -> list[array]:
        return [*super()._arrays(), self.first_words, self.first_pieces, self.opens_sentence]
