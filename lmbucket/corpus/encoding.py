"""Turns text into a store's arrays in one pass and in blocks, so that memory stays level."""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import IO

import numpy as np

from lmbucket.corpus.reader import ReadOptions, texts_by_file
from lmbucket.corpus.sources import place
from lmbucket.corpus.splitting import TextRules, clean, slices, text_lines
from lmbucket.corpus.store import ARRAYS, Contents, array_types, token_type
from lmbucket.corpus.tokenizer import Tokenizer
from lmbucket.corpus.vocabulary import check_size
from lmbucket.errors import LmbucketError

_BLOCK_CHARACTERS = 1 << 19

Block = tuple[np.ndarray, np.ndarray]  # all the ids, and each sentence's length


class Sentences:
    """Blocks of the sentences of some inputs. The accounting fills up as they are read."""

    def __init__(
        self, inputs: Sequence[str | Path], options: ReadOptions, rules: TextRules
    ) -> None:
        self._inputs, self._options, self._rules = inputs, options, rules
        self.name = ", ".join(place(Path(source)) for source in inputs)
        self.documents = array("q")
        self.lines = self.blank_lines = self.sentences = self.bytes = 0

    def __iter__(self) -> Iterator[list[str]]:
        for source in self._inputs:
            before = self.sentences
            for texts in texts_by_file(source, self._options):
                for block in self._blocks(line.text for line in texts):
                    self.bytes += _clean_bytes(block)
                    yield block
            if self.sentences == before:
                raise LmbucketError(f"{place(Path(source))} is empty but for blank lines; add text")

    def _blocks(self, texts: Iterator[str]) -> Iterator[list[str]]:
        block: list[str] = []
        size, in_document, split = 0, False, self._rules.line_sentences
        for text in texts:
            lines = text_lines(text)
            if len(lines) > 1:  # a record of several lines is a document of its own
                in_document = False
            for line in lines:
                found = split(line)
                if not found:
                    self.blank_lines += 1
                elif not in_document:
                    self.documents.append(self.sentences + len(block))
                in_document = bool(found)
                block += found
            if len(lines) > 1:
                in_document = False
            self.lines += len(lines)
            size += len(text)
            if size > _BLOCK_CHARACTERS and block:
                self.sentences += len(block)
                yield block
                block, size = [], 0
        if block:
            self.sentences += len(block)
            yield block


def _clean_bytes(sentences: list[str]) -> int:
    """UTF-8 bytes in NFC, with one byte between words and one to end each sentence."""
    text = " ".join(sentences)
    if text.isascii() and "  " not in text and not any(c in text for c in "\t\v\f\x1c\x1d\x1e\x1f"):
        return len(text) + 1
    return sum(len(part.encode()) + 1 for part in map(clean, slices(text)) if part)


def encoded_blocks(sentences: Sentences, tokenizer: Tokenizer) -> Iterator[Block]:
    for block in sentences:
        rows = tokenizer.encode_batch(block)
        lengths = np.fromiter(map(len, rows), np.int32, len(rows))
        yield np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths


class WordNumbers:
    """Numbers words as they first appear, and counts them, before there is a vocabulary."""

    def __init__(self, split: Callable[[str], Iterable[str]]) -> None:
        self._split = split
        self._numbers: defaultdict[str, int] = defaultdict(count().__next__)
        self._counts = np.zeros(0, np.int64)

    def spool(self, sentences: Sentences, file: IO[bytes]) -> Iterator[Block]:
        """Write the words' numbers to `file` now; the result reads them back."""
        number_of, split, blocks = self._numbers.__getitem__, self._split, 0
        for block in sentences:
            numbers: list[int] = []
            ends = [0]
            for sentence in block:
                if len(sentence) < _BLOCK_CHARACTERS:
                    numbers += map(number_of, split(sentence))
                else:
                    for word in split(sentence):
                        numbers.append(number_of(word))
                        check_size(len(self._numbers), sentences.name)
                ends.append(len(numbers))
            check_size(len(self._numbers), sentences.name)
            flat = np.fromiter(numbers, np.int32, len(numbers))
            counts = np.bincount(flat, minlength=len(self._numbers))
            counts[: len(self._counts)] += self._counts
            self._counts = counts
            file.write(np.array([len(flat), len(block)], np.int64).data)
            file.write(flat.data)
            file.write(np.diff(ends).astype(np.int32).data)
            blocks += 1
        file.seek(0)
        return (_read_block(file) for _ in range(blocks))

    def counts(self) -> dict[str, int]:
        return dict(zip(self._numbers, self._counts.tolist(), strict=True))

    def translator(self, tokenizer: Tokenizer) -> Callable[[Block], Block]:
        """From a spooled block to the tokenizer's ids. Each different word is encoded once."""
        words = list(self._numbers)
        pieces, sizes = array("i"), array("i")
        for start in range(0, len(words), 10_000):
            rows = tokenizer.encode_words(words[start : start + 10_000])
            pieces.extend(chain.from_iterable(rows))
            sizes.extend(map(len, rows))
        ids, size_of = np.array(pieces, np.int32), np.array(sizes, np.int32)
        start_of = np.cumsum(size_of) - size_of
        one_to_one = bool((size_of == 1).all())

        def translate(block: Block) -> Block:
            numbers, lengths = block
            if one_to_one:
                return ids[numbers], lengths
            sizes = size_of[numbers]
            bounds = np.concatenate([[0], np.cumsum(sizes)])
            at = np.arange(bounds[-1]) + np.repeat(start_of[numbers] - bounds[:-1], sizes)
            return ids[at], np.diff(bounds[np.cumsum(lengths)], prepend=0)

        return translate


def _read_block(file: IO[bytes]) -> Block:
    words, sentences = np.frombuffer(file.read(16), np.int64).tolist()
    numbers = np.frombuffer(file.read(4 * words), np.int32)
    return numbers, np.frombuffer(file.read(4 * sentences), np.int32)


def write_arrays(
    blocks: Iterable[Block],
    sentences: Sentences,
    tokenizer: Tokenizer,
    files: Mapping[str, IO[bytes]],
) -> Contents:
    vocabulary = tokenizer.vocabulary
    kind = token_type(len(vocabulary))
    types = array_types(kind)
    sizes, checksums = dict.fromkeys(ARRAYS, 0), dict.fromkeys(ARRAYS, 0)

    def write(name: str, values: np.ndarray) -> None:
        data = values.astype(types[name]).data
        sizes[name] += files[name].write(data)
        checksums[name] = zlib.crc32(data, checksums[name])

    words = unknown = 0
    for ids, lengths in blocks:
        write("tokens", ids)
        write("lengths", lengths)
        words += len(ids)
        if vocabulary.unk_id is not None:
            unknown += int(np.count_nonzero(ids == vocabulary.unk_id))
    write("documents", np.append(sentences.documents, sentences.sentences))
    for file in files.values():
        file.flush()
    counts = {
        "lines": sentences.lines,
        "blank_lines": sentences.blank_lines,
        "sentences": sentences.sentences,
        "tokens": words + sentences.sentences,
        "unknown": unknown,
        "bytes": sentences.bytes,
    }
    return Contents(kind, sizes, checksums, vocabulary.digest, counts)
