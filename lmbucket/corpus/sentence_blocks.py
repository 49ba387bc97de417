"""The sentences of some inputs in blocks, with an account of every line."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from lmbucket.corpus.store import COUNTS
from lmbucket.corpus.word_cache import word_bytes
from lmbucket.errors import LmbucketError
from lmbucket.text.lines import Line, Record
from lmbucket.text.normalisation import normalise
from lmbucket.text.paragraphs import joined, paragraphs
from lmbucket.text.reader import Reading, ReadOptions, text_reading
from lmbucket.text.sources import place
from lmbucket.ticker import ticking
from lmbucket.tokenization.splitting import TextRules, slices

_BLOCK_CHARACTERS = 1 << 18


def _blocks(texts: Iterator[str]) -> Iterator[list[str]]:
    block: list[str] = []
    size = 0
    for text in texts:
        block.append(text)
        size += len(text) + 1
        if size > _BLOCK_CHARACTERS:
            yield block
            block = []
            size = 0
    if block:
        yield block


def _clean_bytes(sentences: list[str]) -> int:
    """Counts UTF-8 bytes in NFC, with one byte after each word: a space, or the sentence's end."""
    total = 0
    for piece in slices(" ".join(sentences)):
        _, in_word = word_bytes(normalise(piece))
        total += int(np.count_nonzero(in_word[1:] | in_word[:-1]))
    return total


def _plain_bytes(sentences: list[str]) -> int:
    return sum(len(sentence.encode()) + 1 for sentence in sentences)


class Sentences:
    """Yields blocks of sentences, once.

    Meanwhile it fills `counts`, and `documents` with each document's first sentence.
    """

    def __init__(
        self,
        inputs: Sequence[str | Path],
        options: ReadOptions,
        rules: TextRules,
        without: Collection[Path] = (),
    ) -> None:
        self._inputs = inputs
        self._options = options
        self._rules = rules
        self._without = without
        self._in_document = False
        self.documents = array("q")
        self.counts = dict.fromkeys(COUNTS, 0)
        self.bad_records = 0
        self.unknown_words = Counter[str]()

    def __iter__(self) -> Iterator[list[str]]:
        for source in self._inputs:
            before = self.counts["sentences"]
            name = place(Path(source))
            reading = text_reading(self._options, unit=self._rules.text_unit)
            blocks = self._read(reading, source)
            yield from ticking(blocks, f"{name}: sentences read", len)
            self.bad_records += reading.bad.count
            if self.counts["sentences"] == before:
                raise LmbucketError(f"{name} is empty but for blank lines; add text")

    def _read(self, reading: Reading, source: str | Path) -> Iterator[list[str]]:
        def text_of(entry: Line | Record) -> str:
            return entry.text.strip() if isinstance(entry, Line) else reading.texts(entry)[0]

        def joined_text(run: Sequence[Line | Record]) -> str:
            self.counts["lines"] += len(run) - 1
            return joined(list(map(text_of, run))) if len(run) > 1 else text_of(run[0])

        for entries in reading.files(source, self._without):
            self._in_document = False
            texts = (
                map(joined_text, paragraphs(entries))
                if self._rules.join_lines
                else map(text_of, entries)
            )
            yield from filter(None, map(self._split, _blocks(texts)))

    def _split(self, texts: list[str]) -> list[str]:
        lines = texts
        separators = 0
        whole = "".join(texts)
        if "\n" in whole or "\r" in whole:
            lines = []
            for text in texts:
                if "\n" in text or "\r" in text:  # such a record is a document of its own
                    lines += ["", *self._rules.lines(text), ""]
                    separators += 2
                else:
                    lines.append(text)
        if self._rules.split_sentences:
            by_line = list(map(self._rules.line_sentences, lines))
            sizes = np.fromiter(map(len, by_line), np.int64)
            sentences = [sentence for of_line in by_line for sentence in of_line]
        else:
            stripped = list(map(str.strip, lines))
            sizes = np.fromiter(map(bool, stripped), np.int64)
            sentences = list(compress(lines if self._rules.reads_whole else stripped, stripped))
        filled = np.concatenate([[self._in_document], sizes > 0])
        starts = (self.counts["sentences"] + np.cumsum(sizes) - sizes)[filled[1:] & ~filled[:-1]]
        self.documents.extend(starts.tolist())
        self._in_document = bool(filled[-1])
        self.counts["lines"] += len(lines) - separators
        self.counts["blank_lines"] += int((sizes == 0).sum()) - separators
        self.counts["sentences"] += len(sentences)
        count_bytes = _plain_bytes if self._rules.verbatim else _clean_bytes
        self.counts["bytes"] += count_bytes(sentences)
        return sentences
