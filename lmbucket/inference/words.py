"""Which of a text's tokens belong to which of its words and lines."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from lmbucket.tokenization.tokenizer import Tokenizer

_CLUSTER = regex.compile(r"\X")


class Word(NamedTuple):
    """`word` is `text[start:end]`. That of a sentence's end is empty."""

    word: str
    start: int
    end: int
    tokens: int
    surprisal: float = 0.0


def _solid_places(text: str, normalised: str) -> list[tuple[int, int]]:
    """For each character of `normalised` but white space, its span in `text`."""
    if text == normalised:
        return [(at, at + 1) for at, sign in enumerate(text) if not sign.isspace()]
    # Normalising changes characters, and leaves the grapheme clusters as many.
    pairs = zip(_CLUSTER.finditer(text), _CLUSTER.findall(normalised), strict=False)
    return [found.span() for found, own in pairs for sign in own if not sign.isspace()]


def _token_counts(
    tokenizer: Tokenizer, sentence: str, spans: list[tuple[int, int]], total: int
) -> list[int]:
    """What each span adds to the one before it, which is right for any kind of tokenizer.

    The first has the rest, since a prefix or white space may stand before it.
    """
    spans = [*spans[:-1], (spans[-1][0], len(sentence))]
    longer = tokenizer.encode_batch(sentence[a:b] for (a, _), (_, b) in pairwise(spans))
    shorter = tokenizer.encode_batch(sentence[a:b] for a, b in spans[:-1])
    added = [max(0, len(a) - len(b)) for a, b in zip(longer, shorter, strict=True)]
    first = max(total - sum(added), 1)
    ends = [min(end, total) for end in accumulate(added, initial=first)]
    return [b - a for a, b in pairwise([0, *ends])]


def line_words(
    tokenizer: Tokenizer, lines: Sequence[str], sentences: Sequence[tuple[str, int, int, bool]]
) -> Iterator[list[tuple[int, Word]]]:
    """For each sentence, its words with their lines' numbers.

    A sentence comes with its number of tokens and of targets, and whether its end is one of those.
    """
    rules = tokenizer.rules
    places = [_solid_places(line, rules.normalised(line)) for line in lines]
    firsts, done = [0, *accumulate(map(len, places))], 0
    for sentence, tokens, targets, ends in sentences:
        sentence, spans, found = rules.normalised(sentence), [], []
        for start, stop in rules.word_spans(sentence):
            while start < stop and done < firsts[-1]:  # a word may go on in the next line
                line = bisect_right(firsts, done) - 1
                size = min(stop - start, firsts[line + 1] - done)
                first = done - firsts[line]
                found.append((line, places[line][first][0], places[line][first + size - 1][1]))
                spans.append((start, start + size))
                start, done = start + size, done + size
        if not found:  # white space alone, after a prefix
            spans, found = [(0, len(sentence))], [(0, 0, len(lines[0]))]
        counts = _token_counts(tokenizer, sentence, spans, tokens)
        counts[0] += targets - ends - tokens  # a first word may be given, and not predicted
        words = [
            (line, Word(lines[line][start:end], start, end, count))
            for (line, start, end), count in zip(found, counts, strict=True)
        ]
        line, _, end = found[-1]
        yield [*words, (line, Word("", end, end, 1))] if ends else words
