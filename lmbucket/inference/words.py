"""Which of a text's tokens belong to which of its words and lines."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from lmbucket.tokenization.tokenizer import Tokenizer

_CLUSTER = regex.compile(r"\X")


class Word(NamedTuple):
    """A word of a text: `word` is `text[start:end]`, which is empty for a sentence's end."""

    word: str
    start: int
    end: int
    tokens: int
    surprisal: float = 0.0


class SentenceCounts(NamedTuple):
    text: str
    tokens: int  # without its prefix's, and without its end
    targets: int  # the tokens that are scored
    scores_end: bool  # whether its end is one of the targets


def _character_spans(text: str, normalised: str) -> list[tuple[int, int]]:
    """Returns the span in `text` of each character of `normalised` that is not white space."""
    if text == normalised:
        return [(at, at + 1) for at, character in enumerate(text) if not character.isspace()]
    # Normalising changes characters, and leaves the grapheme clusters as many.
    pairs = zip(_CLUSTER.finditer(text), _CLUSTER.findall(normalised), strict=False)
    return [
        original.span()
        for original, cluster in pairs
        for character in cluster
        if not character.isspace()
    ]


def _token_counts(
    tokenizer: Tokenizer, sentence: str, spans: list[tuple[int, int]], total: int
) -> list[int]:
    """Returns how many of a sentence's `total` tokens belong to each span.

    A span has the tokens that it adds to the one before it, which is right for any kind of
    tokenizer. The first has the rest, since a prefix or white space may stand before it.
    """
    spans = [*spans[:-1], (spans[-1][0], len(sentence))]
    with_next = tokenizer.encode_batch(
        sentence[start:end] for (start, _), (_, end) in pairwise(spans)
    )
    alone = tokenizer.encode_batch(sentence[start:end] for start, end in spans[:-1])
    added = [max(0, len(both) - len(one)) for both, one in zip(with_next, alone, strict=True)]
    first = max(total - sum(added), 1)
    ends = [min(end, total) for end in accumulate(added, initial=first)]
    return [end - start for start, end in pairwise([0, *ends])]


def line_words(
    tokenizer: Tokenizer, lines: Sequence[str], sentences: Sequence[SentenceCounts]
) -> Iterator[list[tuple[int, Word]]]:
    """Yields, for each of the sentences in these lines, its words, each with its line's index."""
    rules = tokenizer.rules
    # Sentences and lines differ in their white space, so only other characters are counted.
    characters = [_character_spans(line, rules.normalised(line)) for line in lines]
    line_starts = [0, *accumulate(map(len, characters))]
    done = 0
    for sentence in sentences:
        text = rules.normalised(sentence.text)
        spans = []  # of each word in `text`
        places = []  # the same words' lines, and their spans there
        for word_start, word_end in rules.word_spans(text):
            start = word_start
            while start < word_end and done < line_starts[-1]:  # a word may go on in the next line
                line = bisect_right(line_starts, done) - 1
                size = min(word_end - start, line_starts[line + 1] - done)
                first = done - line_starts[line]
                last = first + size - 1
                places.append((line, characters[line][first][0], characters[line][last][1]))
                spans.append((start, start + size))
                start += size
                done += size
        if not places:  # white space alone, after a prefix
            spans = [(0, len(text))]
            places = [(0, 0, len(lines[0]))]
        counts = _token_counts(tokenizer, text, spans, sentence.tokens)
        scored_tokens = sentence.targets - 1 if sentence.scores_end else sentence.targets
        counts[0] -= sentence.tokens - scored_tokens  # a first word may be given, and not predicted
        words = [
            (line, Word(lines[line][start:end], start, end, count))
            for (line, start, end), count in zip(places, counts, strict=True)
        ]
        if sentence.scores_end:
            line, _, end = places[-1]
            words.append((line, Word("", end, end, 1)))
        yield words
