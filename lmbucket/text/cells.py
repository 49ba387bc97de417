"""From the lines of a TSV or CSV file to the cells of its rows, with or without quoting."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal

from more_itertools import peekable

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.lines import Line

DELIMITERS = ("\t", ";", ",")
UNSPLIT = "\x1f"  # for a table of one column, whose commas are text
_MAX_LINES_IN_CELL = 100_000

# Spreadsheets quote the cells of TSV, and most scripts do not, so "either" may hold for a file.
Quoting = Literal["quoted", "plain", "either"]


def used_width(cells: list[str]) -> int:
    """Returns the number of cells, less the empty ones with which spreadsheets pad a row."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def fits(cells: list[str], widths: range) -> bool:
    return len(cells) >= widths[0] and used_width(cells) <= widths[-1]


def _has_spaced_quote(text: str, delimiter: str) -> bool:
    """Returns whether spaces precede a quoted cell. In other rows, spaces belong to the text."""
    return ' "' in text and re.search(f'(^|{delimiter}) +"', text) is not None


def _opens_a_quote(text: str, delimiter: str) -> bool:
    if '"' not in text:
        return False
    return text[0] == '"' or f'{delimiter}"' in text or _has_spaced_quote(text, delimiter)


def unquoted_row(first: str, following: Iterable[str], delimiter: str) -> list[str]:
    """Returns the cells of the row that begins on `first`. Unpaired quotes raise `csv.Error`."""
    if not _opens_a_quote(first, delimiter):
        return first.split(delimiter)
    if csv.field_size_limit() < limits.MAX_LINE_CHARACTERS:
        csv.field_size_limit(limits.MAX_LINE_CHARACTERS)
    is_spaced = _has_spaced_quote(first, delimiter)
    if first.rstrip(" ").endswith('"') and first.count('"') % 2 == 0:
        first = first.rstrip(" ")
    lines = (text + "\n" for text in chain([first], following))
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True))


def line_cells(text: str, delimiter: str) -> list[str]:
    """Returns the cells of one line. Quotes that do not pair up in it are text."""
    try:
        return unquoted_row(text, (), delimiter)
    except csv.Error:
        return text.split(delimiter)


class RowSplitter:
    """Yields each row as it was written, with its cells, or with None if it was skipped as bad.

    `widths` are the numbers of cells that a row may have.
    """

    def __init__(
        self,
        lines: Iterator[Line],
        delimiter: str,
        widths: range,
        quoting: Quoting,
        bad: BadRecords,
    ) -> None:
        self._lines = peekable(lines)
        self._delimiter = delimiter
        self._widths = widths
        self._quoting = quoting
        self._bad = bad

    def __iter__(self) -> Iterator[tuple[Line, list[str] | None]]:
        for line in self._lines:
            if self._quoting == "plain" or not _opens_a_quote(line.text, self._delimiter):
                yield line, line.text.split(self._delimiter)
            else:
                yield self._row_with_quotes(line)

    def _following(self, taken: list[Line]) -> Iterator[str]:
        for line in islice(self._lines, _MAX_LINES_IN_CELL):
            taken.append(line)
            yield line.text

    def _is_plain_row(self, line: Line) -> bool:
        return self._quoting == "either" and fits(line.text.split(self._delimiter), self._widths)

    def _row_with_quotes(self, line: Line) -> tuple[Line, list[str] | None]:
        taken: list[Line] = []
        try:
            cells = unquoted_row(line.text, self._following(taken), self._delimiter)
        except csv.Error as error:
            self._lines.prepend(*taken)  # they are rows of their own
            if self._is_plain_row(line):
                return line, line.text.split(self._delimiter)
            self._bad.meet(
                LmbucketError(
                    f"{line.place}: a quoted cell is not closed properly ({error}); "
                    'put the whole cell in quotes, and write a quote inside it as ""'
                )
            )
            return line, None
        if self._is_plain_row(line):
            if not fits(cells, self._widths):
                self._lines.prepend(*taken)
                return line, line.text.split(self._delimiter)
            if taken and all(self._is_plain_row(later) for later in taken if later.text.strip()):
                raise LmbucketError(
                    f"{line.place}: the lines from here to line {taken[-1].number} may be one row "
                    "with line breaks in a quoted cell, or several rows whose quotes are text; "
                    "give --format quoted-tsv for the first, or --format plain-tsv for the second"
                )
        written = "\n".join(part.text for part in [line, *taken])
        return line._replace(text=written), cells
