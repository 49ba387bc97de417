"""Learns subwords from counted words, with SentencePiece's trainer for byte-pair encoding."""

import io
import re
import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, takewhile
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
    **{"model_type": "bpe", "input_format": "tsv", "num_threads": 1, "minloglevel": 2},
    **{"character_coverage": 1.0, "normalization_rule_name": "identity"},
    **dict.fromkeys(("hard_vocab_limit", "add_dummy_prefix", "remove_extra_whitespaces"), False),
    **dict.fromkeys(("split_by_unicode_script", "split_by_number"), False),
    **{"bos_id": -1, "eos_id": -1, "unk_piece": "<unknown piece>"},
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
    found: Counter[str] = Counter()
    for word, count in counts.items():
        for part in parts(word):
            found[part] += count
    return found


def _merged_pieces(counts: Mapping[str, int], size: int, min_count: int) -> list[str]:
    """Those of several characters, in the order in which they were learnt."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer  # slow to import

    if max(map(len, counts), default=0) > MAX_WORD:
        counts = _recounted(
            counts, lambda w: (w[n : n + MAX_WORD] for n in range(0, len(w), MAX_WORD))
        )
    words = sorted(
        (w for w in counts if w[1:]), key=lambda w: (-counts[w], zlib.crc32(w.encode()), w)
    )
    del words[sum(1 for _ in takewhile(_MOST_CHARACTERS.__ge__, accumulate(map(len, words)))) :]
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
    pieces = [own for own in map(learnt.id_to_piece, range(1, len(learnt))) if own[1:]]
    if min_count == 1:
        return pieces
    used = _recounted({word: counts[word] for word in words}, learnt.encode_as_pieces)
    within = _recounted(used, lambda p: (p[a:b] for b in range(len(p) + 1) for a in range(b)))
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
        counts, lambda word: (BEGINS + own for own in _SPECIAL.sub(" ", word).split())
    )
    letters = sorted({BEGINS, *"".join(counts)})
    room = _room(len(BERT_SPECIALS) + len(letters), size)
    return bpe_document([*letters, *_merged_pieces(counts, size, min_count)[:room]], lowercase)


def _byte_bpe(counts: Mapping[str, int], size: int, min_count: int, lowercase: bool) -> str:
    """No text gives a special token, so that any text comes back from its ids."""

    def spelt(data: bytes) -> str:
        return data.decode("latin-1").translate(_BYTE_LETTERS)

    counts = _recounted(counts, lambda word: (spelt(w.encode()) for w in _GPT2_WORD.findall(word)))
    specials = [token for token in BERT_SPECIALS if token != "[UNK]"]
    room = _room(len(specials) + 256, size)
    pieces = [*spelt(bytes(range(256))), *_merged_pieces(counts, size, min_count)[:room]]
    return byte_level_document(numbered([*specials, *pieces]), merges_of(pieces), ())


def _wordpiece(counts: Mapping[str, int], size: int, min_count: int, lowercase: bool) -> str:
    counts = _recounted(
        counts, lambda w: (BEGINS + own for own in _BERT_WORD.findall(_SPECIAL.sub(" ", w)))
    )
    first, inner = {word[1] for word in counts}, set("".join(word[2:] for word in counts))
    tokens = [*BERT_SPECIALS, *sorted(first), *sorted(CONTINUES + c for c in inner)]
    _room(len(tokens), size)
    # With room to spare, a character may also stand where the text never had it.
    others = [*sorted(inner - first), *sorted(CONTINUES + c for c in first - inner)]
    if 2 * (len(tokens) + len(others)) <= size:
        tokens += others
    for piece in _merged_pieces(counts, size, min_count):
        tokens.append(piece[1:] if piece[0] == BEGINS else CONTINUES + piece)
    return wordpiece_document(list(dict.fromkeys(tokens))[:size], lowercase, as_bert=False)


def learn_subwords(
    kind: str, word_counts: Mapping[str, int], size: int | None, min_count: int, lowercase: bool
) -> str:
    """The tokenizer.json of a tokenizer of that kind, with at most `size` tokens."""
    learn = {"bpe": _bpe, "byte-bpe": _byte_bpe, "wordpiece": _wordpiece}[kind]
    return learn(word_counts, size or DEFAULT_SIZE, min_count, lowercase)
