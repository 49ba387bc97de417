"""The texts to score, each with its place in the input."""

import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError
from lmbucket.text.lines import Line, Record
from lmbucket.text.paragraphs import paragraphs
from lmbucket.text.reader import Reading
from lmbucket.text.sources import STDIN


class Entry(NamedTuple):
    text: str
    number: int  # of its line, or of its place in an array or a list, from 1
    prefix: str = ""
    read: Line | Record | None = None  # if it is from a file


Passage = Sequence[Entry]  # one entry, or the lines of a paragraph


def listed_passages(texts: Iterable[str]) -> Iterator[Passage]:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise LmbucketError(f"texts to score must be strings, not {type(text).__name__}")
        yield [Entry(text, number)]


def file_passages(source: Any, reading: Reading, join_lines: bool) -> Iterator[Passage]:
    """A second field of the `reading` is the prefix."""

    def entry(read: Line | Record) -> Entry:
        if isinstance(read, Record):
            text, *prefix = reading.texts(read)
            return Entry(text, read.source.number, "".join(prefix), read)
        if reading.fields[1:] and read.text.strip():
            raise LmbucketError(
                f"{read.place} is plain text, which has no field {reading.fields[1]!r}; give JSON "
                "or a table with a header"
            )
        return Entry(read.text, read.number, "", read)

    for file in reading.files(source):
        for run in paragraphs(file) if join_lines else zip(file):
            yield list(map(entry, run))


def is_pipe(source: Any) -> bool:
    """Or anything else that can be read only once."""
    path = Path(source)
    return path == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def readiness(source: Any) -> Iterator[Callable[[], bool]]:
    """A test of whether more input is waiting, since a pipe's writer may wait for its answer."""
    watched: Any = None
    if Path(source) == STDIN:
        watched = sys.stdin
    elif is_pipe(source):
        with suppress(OSError):  # reading it says why
            watched = os.open(source, os.O_RDONLY | os.O_NONBLOCK)

    def is_ready() -> bool:
        try:
            return watched is None or bool(select.select([watched], [], [], 0)[0])
        except (OSError, ValueError, TypeError):  # a stand-in without a descriptor never waits
            return True

    try:
        yield is_ready
    finally:
        if isinstance(watched, int):
            os.close(watched)
