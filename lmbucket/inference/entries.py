"""The texts to score, each with its place in the input."""

import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.text.lines import Line, Record
from lmbucket.text.paragraphs import paragraphs
from lmbucket.text.reader import Reading
from lmbucket.text.sources import STDIN, is_store
from lmbucket.text.units import PlainRecord
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer

# A file or a store, and a number that differs for each of its documents.
Document = tuple[Path, int]


class Entry(NamedTuple):
    text: str
    number: int  # of its line, or of its place in an array or a list, from 1
    prefix: str = ""
    read: Line | Record | None = None  # if it is from a file
    ids: list[int] | None = None  # if it is from a store
    document: Document | None = None


Passage = Sequence[Entry]  # one entry, or the lines of a paragraph


def listed_passages(
    texts: Iterable[str], prefixes: Iterable[str] | None = None
) -> Iterator[Passage]:
    """Yields a passage for each text, with its prefix if there are `prefixes`."""
    unused_prefixes = repeat("") if prefixes is None else iter(prefixes)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise LmbucketError(f"texts to score must be strings, not {type(text).__name__}")
        prefix = next(unused_prefixes, None)
        if not isinstance(prefix, str):
            raise LmbucketError(f"text {number} has no prefix; give a string for each text")
        yield [Entry(text, number, prefix)]
    if prefixes is not None and next(unused_prefixes, None) is not None:
        raise LmbucketError("there are more prefixes than texts; give one for each text")


def source_passages(
    source: Any, reading: Reading, tokenizer: Tokenizer, join_lines: bool = False
) -> Iterator[Passage]:
    """Returns the passages of a file, a folder, a pipe or a store."""
    if not is_store(source):
        return _file_passages(source, reading, join_lines)
    if len(reading.fields) > 1:
        raise LmbucketError(f"{source} is a store, which has no fields; leave out prefix_field")
    options = TextOptions(unit=getattr(reading.options, "unit", None))
    (store,) = load_corpora([source], options, tokenizer)
    return _store_passages(store, Path(source), tokenizer)


def _store_passages(store: Store, path: Path, tokenizer: Tokenizer) -> Iterator[Passage]:
    for first, end in pairwise(map(int, store.documents)):
        for index in range(first, end):
            ids = store[index].tolist()
            yield [Entry(tokenizer.decode(ids), index + 1, ids=ids, document=(path, first))]


def _file_passages(source: Any, reading: Reading, join_lines: bool) -> Iterator[Passage]:
    """Yields each text as a passage, or each paragraph's lines. A blank text ends a document."""
    for file in reading.files(source):
        reads = file
        if reading.unit != "line":  # the blank lines between paragraphs are no texts
            reads = (read for read in file if isinstance(read, Record))
        groups = paragraphs(reads) if join_lines else ([read] for read in reads)
        blanks = 0
        for group in groups:
            passage = [_entry(read, reading, blanks) for read in group]
            if not passage[0].text.strip():
                blanks += 1
            yield passage


def _entry(read: Line | Record, reading: Reading, blanks_before: int) -> Entry:
    """Returns the entry of a line or a record. A second field of the `reading` is the prefix."""
    line = read.source if isinstance(read, Record) else read
    document = line.path, blanks_before
    if isinstance(read, Record) and not isinstance(read, PlainRecord):
        text, *prefix = reading.texts(read)
        if not all(isinstance(value, str) for value in read.values):  # so it has been skipped
            read = read._replace(values=[])
        return Entry(text, line.number, "".join(prefix), read, document=document)
    if len(reading.fields) > 1 and line.text.strip():
        raise LmbucketError(
            f"{line.place} is plain text, which has no field {reading.fields[1]!r}; give JSON "
            "or a table with a header"
        )
    return Entry(line.text, line.number, "", read, document=document)


class Shard:
    """A filter that is called on each passage in turn, and keeps those of one shard.

    Blank passages are not counted, or one shard of a double-spaced file would get all the text.
    They go with the text before.
    """

    def __init__(self, index: int, count: int) -> None:
        self._index = index
        self._count = count
        self._texts_seen = 0

    def __call__(self, passage: Passage) -> bool:
        if passage[0].text.strip():
            self._texts_seen += 1
        return max(self._texts_seen - 1, 0) % self._count == self._index


def is_pipe(source: Any) -> bool:
    """Returns whether the source is a pipe, or anything else that can be read only once."""
    path = Path(source)
    return path == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def readiness(source: Any) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether more input is waiting: a pipe's writer may wait for its answer."""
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
