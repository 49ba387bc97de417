"""One answer for each text, in order, from any amount of input."""

import math
import select
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.reader import ReadOptions, read_texts
from lmbucket.corpus.sources import is_store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.inference.likelihood import Likelihood, is_masked, perplexity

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


def _chunked(texts: Iterable[str], more_ready: Callable[[], bool]) -> Iterator[list[str]]:
    """Runs of texts. A run ends early where the next text would keep its answers waiting."""
    chunk: list[str] = []
    size = 0
    try:
        for text in texts:
            if not isinstance(text, str):
                raise LmbucketError(f"texts to score must be strings, not {type(text).__name__}")
            chunk.append(text)
            size += len(text)
            if len(chunk) == _CHUNK_TEXTS or size >= _CHUNK_CHARACTERS or not more_ready():
                yield chunk
                chunk, size = [], 0
    except LmbucketError:
        yield chunk  # the lines before a bad one still get their answers
        raise
    yield chunk


def _input_is_ready() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except (OSError, ValueError, TypeError):  # a stand-in without a descriptor never waits
        return True


@dataclass(frozen=True)
class Scorer:
    likelihood: Likelihood
    batch_size: int
    per_token: bool = False
    blank_is_sentence: bool = False

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size)

    def file(self, source: Any, options: ReadOptions) -> Iterator[Score]:
        if is_store(source):
            return self._store(source)
        texts = (line.text for line in read_texts(source, options))
        return self.texts(texts, _input_is_ready) if source == "-" else self.texts(texts)

    def texts(
        self, texts: Iterable[str], more_ready: Callable[[], bool] = lambda: True
    ) -> Iterator[Score]:
        """A text that the tokenizer splits into sentences gets the sum of theirs."""
        tokenizer = self.likelihood.model.tokenizer
        blank: list[list[int]] = [[]] if self.blank_is_sentence else []
        for chunk in _chunked(texts, more_ready):
            parts = [tokenizer.sentences(text) for text in chunk]
            encoded = iter(tokenizer.encode_batch([part for own in parts for part in own]))
            groups = [[ids for ids in islice(encoded, len(own)) if ids] or blank for own in parts]
            yield from self._score(chunk, groups)

    def _store(self, source: Any) -> Iterator[Score]:
        tokenizer = self.likelihood.model.tokenizer
        (store,) = load_corpora([source], tokenizer=tokenizer)
        start = 0
        while start < len(store):
            within = np.searchsorted(store.offsets, store.offsets[start] + _CHUNK_CHARACTERS // 4)
            stop = min(int(within), start + _CHUNK_TEXTS, len(store))
            groups = [[store[number].tolist()] for number in range(start, stop)]
            yield from self._score([tokenizer.decode(ids) for (ids,) in groups], groups)
            start = stop

    def _score(self, texts: list[str], groups: list[list[list[int]]]) -> Iterator[Score]:
        """`groups` holds each text's encoded sentences."""
        vocabulary = self.likelihood.model.tokenizer.vocabulary
        ending = [] if is_masked(self.likelihood.model) else [vocabulary.eos_id]
        sentences = [ids for group in groups for ids in group]
        found = iter(self.likelihood.of_sentences(sentences, self.batch_size))
        for text, group in zip(texts, groups, strict=True):
            losses = [loss for own in islice(found, len(group)) for loss in own.tolist()]
            nll, tokens = math.fsum(losses), len(losses)
            unknown = sum(ids.count(vocabulary.unk_id) for ids in group)
            surprisals = None
            if self.per_token:
                words = [vocabulary.tokens[target] for ids in group for target in (*ids, *ending)]
                surprisals = list(zip(words, losses, strict=True))
            yield Score(text, 0.0 - nll, tokens, unknown, perplexity(nll, tokens), surprisals)
