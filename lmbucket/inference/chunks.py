"""Cuts the input into chunks: enough to sort into even batches, and little enough to hold."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from lmbucket.errors import LmbucketError
from lmbucket.inference.entries import Passage
from lmbucket.text.lines import Record

T = TypeVar("T")
MAX_TEXTS = 8192
MAX_CHARACTERS = 1 << 20
_FIRST_CHARACTERS = 256
_SECONDS = 2.0  # that a chunk should take, where someone waits for the answers
_MAX_GROWTH = 8


def passage_size(passage: Passage) -> int:
    """Returns the characters that a passage keeps in memory, its whole records included."""
    return sum(
        len(entry.read.source.text if isinstance(entry.read, Record) else entry.text)
        + len(entry.prefix)
        for entry in passage
    )


def chunked(
    passages: Iterable[T],
    is_paced: bool,
    more_ready: Callable[[], bool],
    size_of: Callable[[T], int],
) -> Iterator[list[T]]:
    """Yields the passages in chunks. One ends early unless the next passage is `more_ready`.

    Models differ ten-thousandfold in speed, so if it `is_paced`, a chunk's size follows the time
    that the caller took over the last one.
    """
    chunk: list[T] = []
    size = 0
    limit = _FIRST_CHARACTERS if is_paced else MAX_CHARACTERS
    try:
        for passage in passages:
            chunk.append(passage)
            size += size_of(passage)
            if len(chunk) < MAX_TEXTS and size < limit and more_ready():
                continue
            began = time.monotonic()
            yield chunk
            if is_paced and size >= limit:
                growth = _SECONDS / max(time.monotonic() - began, _SECONDS / _MAX_GROWTH)
                limit = min(max(int(size * growth), _FIRST_CHARACTERS), MAX_CHARACTERS)
            chunk = []
            size = 0
    except LmbucketError:
        yield chunk  # the lines before a bad one still get their answers
        raise
    yield chunk
