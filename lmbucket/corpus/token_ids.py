"""Turns text into a store's arrays in one pass and in blocks, so that memory stays level."""

import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import IO

import numpy as np

from lmbucket.corpus.sentence_blocks import Sentences
from lmbucket.corpus.store import ARRAYS, Contents, array_types, token_type
from lmbucket.corpus.word_cache import Block, WordCache
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.vocabulary import check_size

# How much is looked at to find the commonest unknown words.
_UNKNOWN_EXAMINED = 20_000
_CHARACTERS_EXAMINED = 1 << 20
_UNKNOWN_KEPT = 10


def _flattened(rows: list[list[int]]) -> Block:
    lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths


def encoded_blocks(sentences: Sentences, tokenizer: Tokenizer) -> Iterator[Block]:
    cache = WordCache(tokenizer.id_of, tokenizer.rules) if tokenizer.unit == "word" else None
    unk = tokenizer.vocabulary.unk_id
    examined = 0
    for block in sentences:
        ids, lengths = cache.encode(block) if cache else _flattened(tokenizer.encode_batch(block))
        if unk is not None and examined < _UNKNOWN_EXAMINED:
            places = np.flatnonzero(ids == unk)[: _UNKNOWN_EXAMINED - examined]
            holders = np.unique(np.searchsorted(np.cumsum(lengths), places, "right"))
            text = " ".join(block[number][:_CHARACTERS_EXAMINED] for number in holders)
            sentences.unknown_words.update(tokenizer.unknown_parts(text))
            examined += len(places)
        yield ids, lengths


class _Numbers(dict[str, int]):
    def __missing__(self, word: str) -> int:
        number = self[word] = len(self)
        check_size(len(self), "the text")
        return number


class WordNumbers:
    """Numbers and counts words, or what `split` gives, before there is a vocabulary."""

    def __init__(self, rules: TextRules, split: Callable[[str], Iterable[str]] | None) -> None:
        self._numbers = _Numbers()
        self._counts = np.zeros(0, np.int64)
        number_of = self._numbers.__getitem__
        self._encode: Callable[[list[str]], Block] = WordCache(number_of, rules).encode
        if split is not None:
            self._encode = lambda texts: _flattened(
                [list(map(number_of, split(text))) for text in texts]
            )

    def spool(self, sentences: Sentences, file: IO[bytes]) -> Iterator[Block]:
        """Writes the words' numbers to `file` at once, and returns an iterator that reads them."""
        blocks = 0
        for numbers, lengths in map(self._encode, sentences):
            counts = np.bincount(numbers, minlength=len(self._numbers))
            counts[: len(self._counts)] += self._counts
            self._counts = counts
            file.write(np.array([len(numbers), len(lengths)], np.int64).data)
            file.write(numbers.data)
            file.write(lengths.astype(np.int32).data)
            blocks += 1
        file.seek(0)
        return (_read_block(file) for _ in range(blocks))

    def counts(self) -> dict[str, int]:
        return dict(zip(self._numbers, self._counts.tolist(), strict=True))

    def translator(self, tokenizer: Tokenizer) -> Callable[[Sentences, Block], Block]:
        """Returns a function from a spooled block to ids. It encodes each different word once."""
        words = list(self._numbers)
        pieces = array("i")
        sizes = array("i")
        for start in range(0, len(words), 10_000):
            rows = tokenizer.encode_words(words[start : start + 10_000])
            pieces.extend(chain.from_iterable(rows))
            sizes.extend(map(len, rows))
        ids = np.array(pieces, np.int32)
        size_of = np.array(sizes, np.int32)
        start_of = np.cumsum(size_of) - size_of
        one_to_one = bool((size_of == 1).all())
        unk = -1 if tokenizer.vocabulary.unk_id is None else tokenizer.vocabulary.unk_id
        is_unknown = np.zeros(len(words), bool)
        is_unknown[np.repeat(np.arange(len(words)), size_of)[ids == unk]] = True

        def translate(sentences: Sentences, block: Block) -> Block:
            numbers, lengths = block
            if sentences.unknown_words.total() < _UNKNOWN_EXAMINED:
                unknown = numbers[is_unknown[numbers]][:_UNKNOWN_EXAMINED]
                sentences.unknown_words.update(words[number] for number in unknown)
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
    sizes = dict.fromkeys(ARRAYS, 0)
    checksums = dict.fromkeys(ARRAYS, 0)

    def write(name: str, values: np.ndarray) -> None:
        data = values.astype(types[name]).data
        sizes[name] += files[name].write(data)
        checksums[name] = zlib.crc32(data, checksums[name])

    counts = sentences.counts
    for ids, lengths in blocks:
        write("tokens", ids)
        write("lengths", lengths)
        counts["tokens"] += len(ids)
        if vocabulary.unk_id is not None:
            counts["unknown"] += int(np.count_nonzero(ids == vocabulary.unk_id))
    write("documents", np.append(sentences.documents, counts["sentences"]))
    for file in files.values():
        file.flush()
    counts["tokens"] += counts["sentences"]
    commonest = [word[:60] for word, _ in sentences.unknown_words.most_common(_UNKNOWN_KEPT)]
    return Contents(
        kind, sizes, checksums, vocabulary.digest, counts, commonest, sentences.bad_records
    )
