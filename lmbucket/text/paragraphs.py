"""Finds paragraphs, and joins hard-wrapped lines."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import regex

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.lines import Line, Record

# For a character class: the letters of the scripts that put no spaces between words.
UNSPACED_LETTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED = f"[{UNSPACED_LETTERS}\u3001-\u303f\u30fc\uff01-\uff65]"
_NO_GAP = regex.compile(rf"{_UNSPACED}\n|\n{_UNSPACED}|\p{{L}}-\n\p{{L}}")


def gap_between(before: str, after: str) -> str:
    """Returns a space, or "" in a script that has no spaces and after a word's hyphen."""
    return "" if _NO_GAP.search(f"{before[-2:]}\n{after[:1]}") else " "


def joined(lines: Sequence[str]) -> str:
    """Joins hard-wrapped lines, none of which may be blank."""
    lines = [line.strip() for line in lines]
    return lines[0] + "".join(
        gap_between(before, after) + after for before, after in pairwise(lines)
    )


def paragraphs(entries: Iterable[Line | Record]) -> Iterator[Sequence[Line | Record]]:
    """Yields each run of plain lines. A blank line, or a record, comes alone."""
    run: list[Line] = []
    size = 0
    for entry in entries:
        if isinstance(entry, Line) and entry.text.strip():
            run.append(entry)
            size += len(entry.text) + 100  # what a line costs beside its text
            if size > limits.MAX_LINE_CHARACTERS:
                raise LmbucketError(
                    f"{run[0].place}: a paragraph is over the limit for a line; put blank lines "
                    "between paragraphs, or read a line at a time"
                )
            continue
        if run:
            yield run
        run = []
        size = 0
        yield [entry]
    if run:
        yield run
