"""Learns subwords from counted words, with SentencePiece's trainer for byte-pair encoding."""

import io
import re
import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from tempfile import NamedTemporaryFile
from typing import Any

import regex

from lmbucket.errors import LmbucketError, log
from lmbucket.tokenization.documents import (
    BEGINS,
    CONTINUES,
    MAX_WORD,
    bpe_document,
    byte_level_document,
    merges_of,
    numbered,
    wordpiece_document,
)
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, UNK, any_of

DEFAULT_SIZE = 8000
_MOST_CHARACTERS = 8_000_000  # of different words; the trainer takes about 60 bytes for each
_MANY_WORDS = 50_000
# Plain merges within the words as they are given.
_TRAINING: dict[str, Any] = {
    "model_type": "bpe",
    "input_format": "tsv",
    "num_threads": 1,
    "minloglevel": 2,
    "character_coverage": 1.0,
    "normalization_rule_name": "identity",
    "hard_vocab_limit": False,
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "split_by_unicode_script": False,
    "split_by_number": False,
    "bos_id": -1,
    "eos_id": -1,
    "unk_piece": "<unknown piece>",
}

_SPECIAL = re.compile(any_of([*BERT_SPECIALS, UNK]))
# What each kind's pre-tokenizer will hand to its model.
_SIGNS = rf"\p{{P}}{re.escape(string.punctuation)}"
_BERT_WORD = regex.compile(rf"[^\s{_SIGNS}]+|\S")
_GPT2_WORD = regex.compile(
    r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
)
_UNPRINTED = [*range(33), *range(127, 161), 173]
_BYTE_LETTERS = {byte: 256 + at for at, byte in enumerate(_UNPRINTED)}  # as GPT-2 spells bytes


def _recounted(counts: Mapping[str, int], parts: Callable[[str], Iterable[str]]) -> Counter[str]:
    """Returns how often each of the words' `parts` occurs."""
    part_counts: Counter[str] = Counter()
    for word, count in counts.items():
        for part in parts(word):
            part_counts[part] += count
    return part_counts


def _chunks(word: str) -> Iterable[str]:
    return (word[start : start + MAX_WORD] for start in range(0, len(word), MAX_WORD))


def _substrings(piece: str) -> Iterable[str]:
    return (piece[start:stop] for stop in range(len(piece) + 1) for start in range(stop))


def _commonest_words(counts: Mapping[str, int]) -> list[str]:
    """Returns the words of several characters, commonest first, up to the trainer's limit."""
    words = [word for word in counts if len(word) > 1]
    words.sort(key=lambda word: (-counts[word], zlib.crc32(word.encode()), word))
    fitting = sum(total <= _MOST_CHARACTERS for total in accumulate(map(len, words)))
    return words[:fitting]


def _merged_pieces(counts: Mapping[str, int], size: int, min_count: int) -> list[str]:
    """Returns the pieces of several characters, in the order in which they were learnt."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer  # slow to import

    if max(map(len, counts), default=0) > MAX_WORD:
        counts = _recounted(counts, _chunks)
    words = _commonest_words(counts)
    if not words:
        return []
    if len(words) > _MANY_WORDS:
        log.info("learning %s subwords from %s different words", f"{size:,}", f"{len(words):,}")
    model = io.BytesIO()
    with NamedTemporaryFile("w", encoding="utf-8") as table:
        table.writelines(f"{word}\t{counts[word]}\n" for word in words)
        table.flush()
        SentencePieceTrainer.train(
            input=[table.name], model_writer=model, vocab_size=size + 8, **_TRAINING
        )
    learnt = SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [piece for piece in map(learnt.id_to_piece, range(1, len(learnt))) if len(piece) > 1]
    if min_count == 1:
        return pieces
    used = _recounted({word: counts[word] for word in words}, learnt.encode_as_pieces)
    within = _recounted(used, _substrings)
    return [piece for piece in pieces if within[piece] >= min_count]


def _room(needed: int, size: int) -> int:
    if needed > size:
        raise LmbucketError(
            f"the text's characters and the special tokens need {needed:,} entries; "
            f"raise --max-vocab above that (it is {size:,})"
        )
    return size - needed


def _bpe(counts: Mapping[str, int], size: int, min_count: int, lowercase: bool) -> str:
    counts = _recounted(
        counts, lambda word: (BEGINS + part for part in _SPECIAL.sub(" ", word).split())
    )
    letters = sorted({BEGINS, *"".join(counts)})
    room = _room(len(BERT_SPECIALS) + len(letters), size)
    return bpe_document([*letters, *_merged_pieces(counts, size, min_count)[:room]], lowercase)


def _byte_bpe(counts: Mapping[str, int], size: int, min_count: int, lowercase: bool) -> str:
    """Learns a byte-level BPE. No text gives a special token, so any comes back from its ids."""

    def spelt(data: bytes) -> str:
        return data.decode("latin-1").translate(_BYTE_LETTERS)

    counts = _recounted(
        counts, lambda word: (spelt(part.encode()) for part in _GPT2_WORD.findall(word))
    )
    specials = [token for token in BERT_SPECIALS if token != "[UNK]"]
    room = _room(len(specials) + 256, size)
    pieces = [*spelt(bytes(range(256))), *_merged_pieces(counts, size, min_count)[:room]]
    return byte_level_document(numbered([*specials, *pieces]), merges_of(pieces), ())


def _wordpiece(counts: Mapping[str, int], size: int, min_count: int, lowercase: bool) -> str:
    counts = _recounted(
        counts, lambda word: (BEGINS + part for part in _BERT_WORD.findall(_SPECIAL.sub(" ", word)))
    )
    first = {word[1] for word in counts}
    inner = set("".join(word[2:] for word in counts))
    tokens = [*BERT_SPECIALS, *sorted(first), *sorted(CONTINUES + letter for letter in inner)]
    _room(len(tokens), size)
    # With room to spare, a character may also stand where the text never had it.
    others = [*sorted(inner - first), *sorted(CONTINUES + letter for letter in first - inner)]
    if 2 * (len(tokens) + len(others)) <= size:
        tokens += others
    for piece in _merged_pieces(counts, size, min_count):
        tokens.append(piece[1:] if piece[0] == BEGINS else CONTINUES + piece)
    return wordpiece_document(list(dict.fromkeys(tokens))[:size], lowercase, as_bert=False)


def learn_subwords(
    kind: str, word_counts: Mapping[str, int], size: int | None, min_count: int, lowercase: bool
) -> str:
    """Returns the tokenizer.json of a tokenizer of that kind, with at most `size` tokens."""
    learn = {"bpe": _bpe, "byte-bpe": _byte_bpe, "wordpiece": _wordpiece}[kind]
    return learn(word_counts, size or DEFAULT_SIZE, min_count, lowercase)
