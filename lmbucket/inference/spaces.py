"""Moves the cost of a space from the word after it to the word before.

A subword begins with its space, so the choice that a word is over is charged to the next one
(Oh and Schuler, 2024; Pimentel and Meister, 2024).
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from lmbucket.inference.prefixes import Sentence
from lmbucket.inference.words import Word
from lmbucket.models.scorer import Scorer
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.word_pieces import continuation_ids

_MOST_ROWS, _MOST_TOKENS = 64, 8192  # stepped together


@lru_cache(4)
def begins_word(tokenizer: Tokenizer) -> np.ndarray:
    """For each id, whether it stands for a space and what follows that."""
    size = len(tokenizer.vocabulary)
    if tokenizer.unit == "char":
        return np.arange(size) == tokenizer.vocab.get(" ", -1)
    begins = np.ones(size, bool)
    if tokenizer.unit == "subword":
        begins[continuation_ids(tokenizer)] = False
    return begins


def space_losses(scorer: Scorer, sentences: Sequence[Sentence]) -> list[np.ndarray]:
    """For each sentence, the surprisal of a space before each of its own tokens, and after all."""
    losses = [np.zeros(len(sentence.ids) - sentence.given + 1) for sentence in sentences]
    begins = begins_word(scorer.tokenizer)
    if begins.all():
        return losses
    for numbers in _groups(sentences):
        logprobs, state = scorer.read([sentences[n].ids[: sentences[n].given] for n in numbers])
        for step in range(max(len(losses[number]) for number in numbers)):
            of_spaces = logprobs[:, : len(begins)][:, begins]
            peaks = of_spaces.max(axis=1)
            masses = peaks + np.log(np.exp(of_spaces - peaks[:, None]).sum(axis=1))
            for number, mass in zip(numbers, masses, strict=True):
                losses[number][step] = -mass
            rows = [row for row, number in enumerate(numbers) if step + 1 < len(losses[number])]
            if len(rows) < len(numbers):
                state, numbers = scorer.select(state, rows), [numbers[row] for row in rows]
            ids = [sentences[n].ids[sentences[n].given + step] for n in numbers]
            logprobs, state = scorer.step(state, ids)
    return losses


def _groups(sentences: Sequence[Sentence]) -> Iterator[list[int]]:
    numbers = sorted(range(len(sentences)), key=lambda number: -len(sentences[number].ids))
    start = 0
    while start < len(numbers):
        rows = min(_MOST_ROWS, _MOST_TOKENS // (len(sentences[numbers[start]].ids) + 1) + 1)
        yield numbers[start : start + rows]
        start += rows


def with_trailing_spaces(
    tokenizer: Tokenizer, words: list[Word], sentence: Sentence, losses: np.ndarray, is_open: bool
) -> list[Word]:
    """`words` are one sentence's, and `losses` its `space_losses`. If it `is_open`, no end is
    scored, and its last word pays for a space after it."""
    begins, vocabulary = begins_word(tokenizer), tokenizer.vocabulary
    ids = [*sentence.ids[sentence.given :], vocabulary.eos_id]
    # A first token that nothing precedes may have been given, and not predicted.
    unscored = int(not (vocabulary.opens or sentence.given))
    places = np.cumsum([unscored, *(word.tokens for word in words)])
    moved = np.zeros(len(places))  # across the start of each word, and the end of the last
    for number, (word, place) in enumerate(zip(words, places, strict=False)):
        if word.tokens and (number or sentence.given) and begins[ids[place]]:
            moved[number] = losses[place]
    if is_open and not sentence.text[-1].isspace():
        moved[-1] = losses[-1]
    return [
        word._replace(surprisal=word.surprisal + float(change))
        for word, change in zip(words, np.diff(moved), strict=True)
    ]
