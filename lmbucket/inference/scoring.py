"""One answer for each text, in order, from any amount of input."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.inference.entries import Entry, Passage, file_passages, listed_passages, readiness
from lmbucket.inference.spelling import speller_of
from lmbucket.inference.words import Word, line_words
from lmbucket.models.scorer import Scorer, perplexity
from lmbucket.text.json_lines import looks_like_json
from lmbucket.text.lines import Record
from lmbucket.text.paragraphs import gap_between, joined
from lmbucket.text.reader import Reading
from lmbucket.text.sources import is_store

# Enough to sort into batches of nearly one length, and little enough to hold.
_CHUNK_TEXTS = 8192
_CHUNK_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Score:
    """A text's natural log-probability over `tokens` targets. A blank text has none."""

    text: str
    logprob: float
    tokens: int
    unknown: int
    perplexity: float | None
    per_token: list[tuple[str, float]] | None = None
    """Each target and its surprisal, when asked for."""
    record: str | None = None
    """The whole line, when the text is one field of a JSON record."""
    per_word: list[Word] | None = None
    """Each word with its offsets and its tokens' summed surprisal, when asked for."""
    number: int = field(default=0, compare=False)
    """Its line in its file, or its place in an array, a store or a list; from 1."""
    file: Path | None = field(default=None, compare=False)


class _Sentence(NamedTuple):
    text: str
    ids: list[int]
    given: int = 0  # of its ids, those of the prefix


def _chunked(
    passages: Iterable[Passage], more_ready: Callable[[], bool]
) -> Iterator[list[Passage]]:
    """A chunk ends early where the next passage would keep its answers waiting."""
    chunk: list[Passage] = []
    size = 0
    try:
        for passage in passages:
            chunk.append(passage)
            for text, _, prefix, read in passage:
                size += len(read.source.text if isinstance(read, Record) else text) + len(prefix)
            if len(chunk) == _CHUNK_TEXTS or size >= _CHUNK_CHARACTERS or not more_ready():
                yield chunk
                chunk, size = [], 0
    except LmbucketError:
        yield chunk  # the lines before a bad one still get their answers
        raise
    yield chunk


@dataclass(frozen=True)
class TextScorer:
    scorer: Scorer
    batch_size: int
    per_token: bool = False
    per_word: bool = False
    prefix: str = ""
    blank_is_sentence: bool = False
    begin_alike: bool = False  # whether many texts share their beginnings

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size)
        if not isinstance(self.prefix, str):
            raise LmbucketError(f"prefix must be a string, not {type(self.prefix).__name__}")

    def file(self, source: Any, reading: Reading, join_lines: bool) -> Iterator[Score]:
        if is_store(source):
            yield from self._store(source)
            return
        with readiness(source) as more_ready:
            yield from self.passages(file_passages(source, reading, join_lines), more_ready)

    def texts(self, texts: Iterable[str]) -> Iterator[Score]:
        return self.passages(listed_passages(texts))

    def passages(
        self, passages: Iterable[Passage], more_ready: Callable[[], bool] = lambda: True
    ) -> Iterator[Score]:
        """A text that the tokenizer splits into sentences gets the sum of theirs."""
        tokenizer = self.scorer.tokenizer
        if self.prefix:
            passages = ([own[0]._replace(prefix=self.prefix), *own[1:]] for own in passages)
        for chunk in _chunked(passages, more_ready):
            parts = [self._sentences(passage) for passage in chunk]
            encoded = iter(tokenizer.encode_batch([part for own in parts for part in own]))
            groups = [[_Sentence(text, next(encoded)) for text in own] for own in parts]
            for passage, group in zip(chunk, groups, strict=True):
                if group and passage[0].prefix.strip():
                    group[0] = self._after(passage[0].prefix, group[0].text)
            yield from self._score(chunk, groups)

    def spelling(self, score: Score) -> tuple[float, int]:
        """What spelling out its unknown words would cost besides, and their characters."""
        return speller_of(self.scorer.tokenizer).cost(score.text) if score.unknown else (0.0, 0)

    def _sentences(self, passage: Passage) -> list[str]:
        text = joined([entry.text for entry in passage]) if passage[1:] else passage[0].text
        return self.scorer.tokenizer.sentences(text) or [""] * self.blank_is_sentence

    def _after(self, prefix: str, text: str) -> _Sentence:
        """The two are joined as wrapped lines are. A space between them belongs to the text."""
        stem = prefix.rstrip(" ")
        gap = prefix[len(stem) :] or ("" if stem[-1].isspace() else gap_between(stem, text))
        encode = self.scorer.tokenizer.encode
        given, whole = encode(stem), encode(stem + gap + text)
        if whole[: len(given)] != given or whole == given:  # a token would reach across
            whole = given + encode(text)
        return _Sentence(text, whole, len(given))

    def _store(self, source: Any) -> Iterator[Score]:
        tokenizer = self.scorer.tokenizer
        (store,) = load_corpora([source], tokenizer=tokenizer)
        if self.per_word or self.prefix:
            yield from self.texts(map(tokenizer.decode, store))
            return
        passages = ([Entry(tokenizer.decode(ids), number)] for number, ids in enumerate(store, 1))
        for chunk in _chunked(passages, lambda: True):
            groups = [[_Sentence("", store[entry.number - 1].tolist())] for (entry,) in chunk]
            yield from self._score(chunk, groups)

    def _losses(self, sentences: Sequence[_Sentence]) -> list[np.ndarray]:
        if not sentences:
            return []
        scorer = self.scorer
        store = Store.from_sentences([sentence.ids for sentence in sentences], scorer.tokenizer)
        if not (self.begin_alike or any(sentence.given for sentence in sentences)):
            return scorer.sentence_losses(store, self.batch_size)
        unopened = not scorer.tokenizer.vocabulary.opens
        given = [max(0, sentence.given - unopened) for sentence in sentences]
        return scorer.shared_losses(store, given, self.batch_size)

    def _score(self, chunk: list[Passage], groups: list[list[_Sentence]]) -> Iterator[Score]:
        eos = self.scorer.tokenizer.vocabulary.eos_id
        ending = [eos] if eos is not None and self.scorer.scores_ending else []
        found = iter(self._losses([sentence for group in groups for sentence in group]))
        for passage, group in zip(chunk, groups, strict=True):
            losses, targets, sizes = [], [], []
            for sentence, own in zip(group, found, strict=False):
                ids = sentence.ids + ending
                losses += own.tolist()
                targets += ids[len(ids) - len(own) :]
                sizes.append((sentence.text, len(sentence.ids) - sentence.given, len(own)))
            if not (passage[1:] or self.per_word):
                yield self._answer(passage[0], targets, losses, None)
                continue
            lines, done = [entry.text for entry in passage], 0
            words: list[list[Word]] = [[] for _ in passage]
            for line, word in line_words(self.scorer.tokenizer, lines, sizes, bool(ending)):
                words[line].append(
                    word._replace(surprisal=math.fsum(losses[done : done + word.tokens]))
                )
                done += word.tokens
            pairs = iter(targets), iter(losses)
            for entry, own_words in zip(passage, words, strict=True):
                count = sum(word.tokens for word in own_words)
                shares: list[Any] = [list(islice(each, count)) for each in pairs]
                yield self._answer(
                    entry, shares[0], shares[1], own_words if self.per_word else None
                )

    def _answer(
        self, entry: Entry, targets: list[int], losses: list[float], words: list[Word] | None
    ) -> Score:
        vocabulary, nll = self.scorer.tokenizer.vocabulary, math.fsum(losses)
        unknown = 0 if vocabulary.unk_id is None else targets.count(vocabulary.unk_id)
        surprisals = None
        if self.per_token:
            surprisals = [
                (vocabulary.tokens[n], loss) for n, loss in zip(targets, losses, strict=True)
            ]
        source = entry.read.source if isinstance(entry.read, Record) else entry.read
        is_json = source and source.text != entry.text and looks_like_json(source.text)
        return Score(
            *(
                entry.text,
                0.0 - nll,
                len(losses),
                unknown,
                perplexity(nll, len(losses)),
                surprisals,
            ),
            record=source.text if source and is_json else None,
            per_word=words,
            number=entry.number,
            file=source.path if source else None,
        )
