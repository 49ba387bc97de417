"""The sentences of some inputs in blocks, with an account of every line."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lmbucket.corpus.store import COUNTS
from lmbucket.corpus.word_cache import word_bytes
from lmbucket.errors import LmbucketError
from lmbucket.text.lines import Line
from lmbucket.text.normalisation import normalise
from lmbucket.text.reader import ReadOptions, texts_by_file
from lmbucket.text.sources import place
from lmbucket.tokenization.splitting import TextRules, slices, text_lines

_BLOCK_CHARACTERS = 1 << 18


def _blocks(records: Iterator[Line]) -> Iterator[list[str]]:
    block: list[str] = []
    size = 0
    for text, _, _ in records:
        block.append(text)
        size += len(text) + 1
        if size > _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _clean_bytes(sentences: list[str]) -> int:
    """UTF-8 bytes in NFC, with one byte after each word: a space, or the sentence's end."""
    total = 0
    for piece in slices(" ".join(sentences)):
        _, in_word = word_bytes(normalise(piece))
        total += np.count_nonzero(in_word[1:] | in_word[:-1])
    return int(total)


def _plain_bytes(sentences: list[str]) -> int:
    return sum(len(sentence.encode()) + 1 for sentence in sentences)


class Sentences:
    """Iterate once; the counts and `documents`, each one's first sentence, fill up meanwhile."""

    def __init__(
        self, inputs: Sequence[str | Path], options: ReadOptions, rules: TextRules
    ) -> None:
        self._inputs, self._options, self._rules = inputs, options, rules
        self._in_document = False
        self.documents = array("q")
        self.counts = dict.fromkeys(COUNTS, 0)

    def __iter__(self) -> Iterator[list[str]]:
        for source in self._inputs:
            before = self.counts["sentences"]
            for records in texts_by_file(source, self._options):
                self._in_document = False
                yield from filter(None, map(self._split, _blocks(records)))
            if self.counts["sentences"] == before:
                raise LmbucketError(f"{place(Path(source))} is empty but for blank lines; add text")

    def _split(self, texts: list[str]) -> list[str]:
        lines, separators = texts, 0
        joined = "".join(texts)
        if "\n" in joined or "\r" in joined:
            lines = []
            for inner in map(text_lines, texts):
                several = len(inner) > 1  # such a record is a document of its own
                lines += ["", *inner, ""] if several else inner
                separators += 2 * several
        if self._rules.split_sentences:
            found = list(map(self._rules.line_sentences, lines))
            sizes = np.fromiter(map(len, found), np.int64)
            sentences = [sentence for of_line in found for sentence in of_line]
        else:
            stripped = list(map(str.strip, lines))
            sizes = np.fromiter(map(bool, stripped), np.int64)
            sentences = list(filter(None, stripped))
        filled = np.concatenate([[self._in_document], sizes > 0])
        starts = (self.counts["sentences"] + np.cumsum(sizes) - sizes)[filled[1:] & ~filled[:-1]]
        self.documents.extend(starts.tolist())
        self._in_document = bool(filled[-1])
        self.counts["lines"] += len(lines) - separators
        self.counts["blank_lines"] += int((sizes == 0).sum()) - separators
        self.counts["sentences"] += len(sentences)
        self.counts["bytes"] += (_plain_bytes if self._rules.verbatim else _clean_bytes)(sentences)
        return sentences
