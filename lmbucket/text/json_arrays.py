"""The records of a JSON array, as a stream: it may be one line of any length.

Each element goes through the parser that reads JSON Lines, so both forms give the same values.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.json_lines import json_fields
from lmbucket.text.lines import Line, Record, require_few_blanks
from lmbucket.text.sources import place

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_LINE_BREAK = re.compile(r"\n\s*")  # a string cannot hold one
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # but for strings and numbers


class _Scanner:
    """Walks through the text, of which it holds little more than one element."""

    def __init__(self, pieces: Iterator[str], path: Path, number: int) -> None:
        self._pieces = pieces
        self._path = path
        self._text = ""
        self._position = 0
        self.number = number  # of the line at the position

    def _advance(self, position: int) -> None:
        self.number += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is unread, so that parsing a long element again takes linear time."""
        parts = [self._text[self._position :]]
        size = unread = len(parts[0])
        if unread > limits.MAX_LINE_CHARACTERS:
            raise LmbucketError(
                f"{place(self._path, self.number)}: a record is over the limit of "
                f"{limits.MAX_LINE_CHARACTERS:,} characters; split it"
            )
        for piece in self._pieces:
            parts.append(piece)
            size += len(piece)
            if size > min(2 * unread, limits.MAX_LINE_CHARACTERS):
                break
        self._text = "".join(parts)
        self._position = 0
        return size > unread

    def broken(self, cause: str) -> LmbucketError:
        return LmbucketError(
            f"{place(self._path, self.number)}: broken JSON ({cause}); mend it, since an array "
            "cannot be read past that"
        )

    def peek(self) -> str:
        """Returns the first character after white space, or "" at the end."""
        first_line = self.number
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            require_few_blanks(self.number - first_line, self._path, self.number)
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def takes(self, character: str) -> bool:
        """Steps over `character` if it comes next, and returns whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def _may_be_cut(self, position: int) -> bool:
        return len(self._text) - position <= _LONGEST_TOKEN

    def element(self) -> tuple[Any, str]:
        """Returns the next element's value, and its text as it was written."""
        self.peek()
        while True:
            start = self._position
            try:
                value, end = _DECODER.raw_decode(self._text, start)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._may_be_cut(error.pos)
                if is_cut and self._read_more():
                    continue
                self._advance(self._position + error.pos - start)
                raise self.broken(error.msg.removesuffix(" at")) from error
            except RecursionError as error:
                raise self.broken("nested past Python's limit") from error
            except ValueError as error:  # such as a number of thousands of digits
                raise self.broken(str(error)) from error
            written = self._text[start:end]
            # Only a number has no character that closes it.
            if not (written[-1].isdigit() and self._may_be_cut(end) and self._read_more()):
                self._advance(self._position + len(written))
                return value, written


def _elements(pieces: Iterator[str], path: Path, first: int) -> Iterator[tuple[Any, str, str]]:
    """Yields each element's value, its text and its place, with the line that it ends on."""
    scanner = _Scanner(pieces, path, first)
    count = 0
    if not scanner.takes("["):
        raise scanner.broken("an array begins with [")
    while not scanner.takes("]"):
        if count and not scanner.takes(","):
            raise scanner.broken("a comma or ] must follow each record")
        value, written = scanner.element()
        count += 1
        yield value, written, f"{place(path, scanner.number)}, record {count}"
    if scanner.peek():
        raise scanner.broken("more follows the end of the array")


def array_elements(pieces: Iterator[str], path: Path, first: int) -> Iterator[tuple[Any, str]]:
    """Yields each element's value, with its place for messages."""
    return ((value, where) for value, _, where in _elements(pieces, path, first))


def array_records(
    pieces: Iterator[str],
    path: Path,
    first: int,
    names: Sequence[str],
    bad: BadRecords,
    optional: Collection[str] = (),
) -> Iterator[Record]:
    """Yields the elements as records, numbered from 1. A bare string is a record of one field."""
    for number, (element, written, where) in enumerate(_elements(pieces, path, first), 1):
        values = []
        try:
            is_bare = isinstance(element, str) and all(name in optional for name in names[1:])
            record = {names[0]: element} if is_bare else element
            values = json_fields(record, names, where, optional)
        except LmbucketError as error:
            bad.meet(error)
        yield Record(values, RecordLine(_LINE_BREAK.sub("", written), path, number))


class RecordLine(Line):
    """A record that had no line of its own, written as JSON Lines would have it."""

    @property
    def place(self) -> str:
        return f"{place(self.path)}, record {self.number}"
