"""What one text of a plain file is: a line, a paragraph or the whole file."""

from collections.abc import Iterable, Iterator
from typing import Literal

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.lines import Line, Record
from lmbucket.text.paragraphs import paragraphs

TextUnit = Literal["line", "paragraph", "file"]


class PlainRecord(Record):
    """A paragraph of a plain file, or all of one."""


def in_units(entries: Iterator[Line | Record], unit: TextUnit) -> Iterator[Line | Record]:
    """Regroups one file's entries by `unit`.

    A paragraph or a file becomes a record, with its line breaks and indentation. The blank lines
    between paragraphs stay lines.
    """
    if unit == "line":
        return entries
    return _paragraph_records(entries) if unit == "paragraph" else _file_record(entries)


def _record(text: str, first: Line) -> Record:
    return PlainRecord([text], first._replace(text=text))


def _paragraph_records(entries: Iterable[Line | Record]) -> Iterator[Line | Record]:
    for run in paragraphs(entries):
        lines = [entry for entry in run if isinstance(entry, Line) and entry.text.strip()]
        yield _record("\n".join(line.text for line in lines), lines[0]) if lines else run[0]


def _file_record(entries: Iterator[Line | Record]) -> Iterator[Line | Record]:
    first = None
    texts = []
    size = 0
    for entry in entries:
        if isinstance(entry, Record):  # the file is not plain, and only blank lines came before
            yield entry
            yield from entries
            return
        if first is None:
            first = entry
        texts.append(entry.text)
        size += len(entry.text) + 1
        if size > limits.MAX_LINE_CHARACTERS:
            raise LmbucketError(
                f"{entry.place}: the file is over the limit of {limits.MAX_LINE_CHARACTERS:,} "
                "characters for one text; use --unit paragraph"
            )
    if first is not None:
        yield _record("\n".join(texts), first)
