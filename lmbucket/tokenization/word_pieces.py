"""Which subword tokens belong to one word."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from lmbucket.tokenization.documents import BEGINS, CONTINUES
from lmbucket.tokenization.special_tokens import NEVER_SPLIT, token_ids

_BYTE_LEVEL = "Ġ"
PART_OF_A_CHARACTER = "\ufffd"  # what some of a character's bytes decode to


def _marked(tokenizer: Any) -> tuple[str, set[int]]:
    """Returns the mark that the tokenizer uses, and the ids of the pieces that continue a word.

    WordPiece marks those pieces; byte-level BPE and SentencePiece mark the others.
    """
    table = token_ids(tokenizer)
    marked = {
        mark: {number for token, number in table.items() if token.startswith(mark)}
        for mark in (CONTINUES, _BYTE_LEVEL, BEGINS)
    }
    mark = max(marked, key=lambda name: len(marked[name]))
    if mark == CONTINUES:
        return mark, marked[mark]
    return mark, set(table.values()) - marked[mark]


def continuation_ids(tokenizer: Any) -> list[int]:
    return sorted(_marked(tokenizer)[1])


@lru_cache(4)
def later_pieces(tokenizer: Any) -> np.ndarray:
    """Returns the ids that no text begins with.

    A byte-level BPE has none, since a text's first word has no mark either.
    """
    mark, continuing = _marked(tokenizer)
    table = token_ids(tokenizer)
    continuing -= {table.get(token, -1) for token in NEVER_SPLIT}
    first = tokenizer.encode("a")[0]
    return np.array([] if mark == _BYTE_LEVEL or first in continuing else sorted(continuing), int)


def _kind(character: str) -> tuple[bool, bool, bool]:
    is_letter = character.isalpha() or character == PART_OF_A_CHARACTER
    return is_letter, character.isnumeric(), character.isspace()


class WordFinder:
    """Finds words as the tokenizer itself splits them before it looks for pieces."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._text = cache(lambda number: tokenizer.decode([number]))

    @cached_property
    def _marks(self) -> tuple[str, set[int]]:
        return _marked(self._tokenizer)

    def _joins(self, before: int, number: int) -> bool:
        mark, continuing = self._marks
        if number not in continuing or mark != _BYTE_LEVEL:
            return number in continuing
        # It also splits between letters, digits, spaces and other signs, and marks nothing there.
        return _kind(self._text(before)[-1:]) == _kind(self._text(number)[:1])

    def ends(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns for each token the place after the last token of its word."""
        joins = np.array([self._joins(*pair) for pair in pairwise(ids)], bool)
        ends = np.append(np.flatnonzero(~joins) + 1, len(ids))
        return ends[np.searchsorted(ends, np.arange(len(ids)), "right")]
