"""One answer for each text, in order, from any amount of input."""

import math
import select
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat, tee
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.models.scorer import Scorer, perplexity
from lmbucket.text.json_lines import looks_like_json
from lmbucket.text.lines import filled_files
from lmbucket.text.reader import ReadOptions, file_texts
from lmbucket.text.sources import STDIN, is_store

# Enough to sort into batches of nearly one length, and little enough to hold.
_CHUNK_TEXTS = 8192
_CHUNK_CHARACTERS = 1 << 20

_Entry = tuple[str, str | None]  # a text, and its record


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


def _chunked(entries: Iterable[_Entry], more_ready: Callable[[], bool]) -> Iterator[list[_Entry]]:
    """A chunk ends early where the next entry would keep its answers waiting."""
    chunk: list[_Entry] = []
    size = 0
    try:
        for text, record in entries:
            if not isinstance(text, str):
                raise LmbucketError(f"texts to score must be strings, not {type(text).__name__}")
            chunk.append((text, record))
            size += len(record or text)
            if len(chunk) == _CHUNK_TEXTS or size >= _CHUNK_CHARACTERS or not more_ready():
                yield chunk
                chunk, size = [], 0
    except LmbucketError:
        yield chunk  # the lines before a bad one still get their answers
        raise
    yield chunk


def _texts_and_records(source: Any, options: ReadOptions) -> Iterator[_Entry]:
    """Each text with the JSON record around it, if any, which a filter has to keep whole."""
    for path, lines in filled_files(source, options.encoding):
        if path == STDIN and options.format is None and options.field == ReadOptions.field:
            # The reader would wait for a line with text, to guess the format from it.
            while (first := next(lines, None)) and not first.text.strip():
                yield first.text, None
            lines = chain([first] if first else [], lines)
        physical, parsed = tee(lines)
        for line in file_texts(path, parsed, options):
            whole = next(one.text for one in physical if one.number == line.number)
            yield line.text, whole if whole != line.text and looks_like_json(whole) else None


def _input_is_ready() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except (OSError, ValueError, TypeError):  # a stand-in without a descriptor never waits
        return True


@dataclass(frozen=True)
class TextScorer:
    scorer: Scorer
    batch_size: int
    per_token: bool = False
    blank_is_sentence: bool = False

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size)

    def file(self, source: Any, options: ReadOptions) -> Iterator[Score]:
        if is_store(source):
            return self._store(source)
        more_ready = _input_is_ready if Path(source) == STDIN else None
        return self._entries(_texts_and_records(source, options), more_ready)

    def texts(self, texts: Iterable[str]) -> Iterator[Score]:
        return self._entries(zip(texts, repeat(None)))

    def _entries(
        self, entries: Iterable[_Entry], more_ready: Callable[[], bool] | None = None
    ) -> Iterator[Score]:
        """A text that the tokenizer splits into sentences gets the sum of theirs."""
        tokenizer = self.scorer.tokenizer
        blank: list[list[int]] = [[]] if self.blank_is_sentence else []
        for chunk in _chunked(entries, more_ready or (lambda: True)):
            parts = [tokenizer.sentences(text) for text, _ in chunk]
            encoded = iter(tokenizer.encode_batch([part for own in parts for part in own]))
            groups = [[ids for ids in islice(encoded, len(own)) if ids] or blank for own in parts]
            yield from self._score(chunk, groups)

    def _store(self, source: Any) -> Iterator[Score]:
        tokenizer = self.scorer.tokenizer
        (store,) = load_corpora([source], tokenizer=tokenizer)
        start = 0
        while start < len(store):
            within = np.searchsorted(store.offsets, store.offsets[start] + _CHUNK_CHARACTERS // 4)
            stop = min(int(within), start + _CHUNK_TEXTS, len(store))
            groups = [[store[number].tolist()] for number in range(start, stop)]
            yield from self._score([(tokenizer.decode(ids), None) for (ids,) in groups], groups)
            start = stop

    def _losses(self, sentences: list[list[int]]) -> list[np.ndarray]:
        """Each sentence's, from a fresh state, in the order given."""
        if not sentences:
            return []
        store = Store.from_sentences(sentences, self.scorer.tokenizer)
        return self.scorer.sentence_losses(store, self.batch_size)

    def _score(self, chunk: list[_Entry], groups: list[list[list[int]]]) -> Iterator[Score]:
        """`groups` holds each text's encoded sentences."""
        vocabulary = self.scorer.tokenizer.vocabulary
        eos, unk = vocabulary.eos_id, vocabulary.unk_id
        ending = [eos] if eos is not None and self.scorer.scores_ending else []
        sentences = [ids for group in groups for ids in group]
        found = iter(self._losses(sentences))
        for (text, record), group in zip(chunk, groups, strict=True):
            losses = [loss for own in islice(found, len(group)) for loss in own.tolist()]
            nll, tokens = math.fsum(losses), len(losses)
            unknown = 0 if unk is None else sum(ids.count(unk) for ids in group)
            surprisals = None
            if self.per_token:
                targets = (n for ids in group for n in (*ids, *ending)[not vocabulary.opens :])
                words = [vocabulary.tokens[target] for target in targets]
                surprisals = list(zip(words, losses, strict=True))
            yield Score(
                text, 0.0 - nll, tokens, unknown, perplexity(nll, tokens), surprisals, record
            )
