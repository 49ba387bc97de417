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

# The limits on what is stepped together.
_MAX_ROWS = 64
_MAX_TOKENS = 8192


@lru_cache(4)
def begins_word(tokenizer: Tokenizer) -> np.ndarray:
    """Returns, for each id, whether it stands for a space and what follows that."""
    size = len(tokenizer.vocabulary)
    if tokenizer.unit == "char":
        return np.arange(size) == tokenizer.vocab.get(" ", -1)
    begins = np.ones(size, bool)
    if tokenizer.unit == "subword":
        begins[continuation_ids(tokenizer)] = False
    return begins


def space_losses(scorer: Scorer, sentences: Sequence[Sentence]) -> list[np.ndarray]:
    """Returns, for each sentence, the surprisal of a space before each token and after the last.

    The tokens of a prefix are left out.
    """
    losses = [np.zeros(len(sentence.ids) - sentence.given + 1) for sentence in sentences]
    begins = begins_word(scorer.tokenizer)
    if begins.all():
        return losses
    for group in _groups(sentences):
        prefixes = [sentences[number].ids[: sentences[number].given] for number in group]
        logprobs, state = scorer.read(prefixes)
        alive = group  # the sentence in each row
        for step in range(max(len(losses[number]) for number in group)):
            of_spaces = logprobs[:, : len(begins)][:, begins]
            peaks = of_spaces.max(axis=1)
            log_sums = peaks + np.log(np.exp(of_spaces - peaks[:, None]).sum(axis=1))
            for number, log_sum in zip(alive, log_sums, strict=True):
                losses[number][step] = -log_sum
            rows = [row for row, number in enumerate(alive) if step + 1 < len(losses[number])]
            if len(rows) < len(alive):
                state = scorer.select(state, rows)
                alive = [alive[row] for row in rows]
            ids = [sentences[number].ids[sentences[number].given + step] for number in alive]
            logprobs, state = scorer.step(state, ids)
    return losses


def _groups(sentences: Sequence[Sentence]) -> Iterator[list[int]]:
    """Yields the sentences' numbers in batches, the longest sentences first."""
    numbers = sorted(range(len(sentences)), key=lambda number: -len(sentences[number].ids))
    start = 0
    while start < len(numbers):
        rows = min(_MAX_ROWS, _MAX_TOKENS // (len(sentences[numbers[start]].ids) + 1) + 1)
        yield numbers[start : start + rows]
        start += rows


def with_trailing_spaces(
    tokenizer: Tokenizer, words: list[Word], sentence: Sentence, losses: np.ndarray, is_open: bool
) -> list[Word]:
    """Returns one sentence's `words`, each paying for the space after it and not the one before.

    `losses` are the sentence's `space_losses`. If it `is_open`, no end is scored, and its last word
    pays for a space after it.
    """
    begins = begins_word(tokenizer)
    vocabulary = tokenizer.vocabulary
    ids = [*sentence.ids[sentence.given :], vocabulary.eos_id]
    # A first token that nothing precedes may have been given, and not predicted.
    unscored = 0 if vocabulary.opens or sentence.given else 1
    starts = np.cumsum([unscored, *(word.tokens for word in words)])
    moved = np.zeros(len(starts))  # across the start of each word, and the end of the last
    for number, (word, start) in enumerate(zip(words, starts, strict=False)):
        if word.tokens and (number or sentence.given) and begins[ids[start]]:
            moved[number] = losses[start]
    if is_open and not sentence.text[-1].isspace():
        moved[-1] = losses[-1]
    return [
        word._replace(surprisal=word.surprisal + float(change))
        for word, change in zip(words, np.diff(moved), strict=True)
    ]
