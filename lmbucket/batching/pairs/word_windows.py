"""Cuts a sentence that is to be tagged into rows that fit, between its words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmbucket.rounding import ceil_div


class Window(NamedTuple):
    ids: list[int]
    firsts: list[int]  # where each word's first piece stands, once [CLS] is before the ids


def word_windows(words: Sequence[list[int]], max_length: int) -> Iterator[Window]:
    """Yields windows that hold each word once. A word that would overfill one loses its end.

    They are about equally long, or the last word might be left without any context.
    """
    room = max_length - 2
    total = sum(min(len(pieces), room) for pieces in words)
    even_size = ceil_div(total, ceil_div(total, room) or 1)
    window = Window([], [])
    for pieces in words:
        kept = pieces[:room]
        if len(window.ids) >= even_size or len(window.ids) + len(kept) > room:
            yield window
            window = Window([], [])
        window.firsts.append(len(window.ids) + 1)
        window.ids.extend(kept)
    if window.ids:
        yield window
