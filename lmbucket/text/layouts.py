"""A table's layout: its delimiter, its quoting and where its columns are.

The header or the caller says what the layout is. A table that has two readings is refused.
"""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from lmbucket.errors import LmbucketError
from lmbucket.text.cells import DELIMITERS, UNSPLIT, Quoting, fits, line_cells, unquoted_row
from lmbucket.text.headers import (
    HEADER_WITHIN,
    column_positions,
    header_delimiter,
    missing_header,
    skip_title,
)
from lmbucket.text.lines import Line, peek

# With a header, "tsv" and "csv" take whichever delimiter it has. The other three take only theirs.
TABLE_FORMATS = {
    "tsv": "\t",
    "csv": ",",
    "plain-tsv": "\t",
    "quoted-tsv": "\t",
    "semicolon-csv": ";",
}
_QUOTING: dict[str | None, Quoting] = {"plain-tsv": "plain", "quoted-tsv": "quoted"}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What is known of a table before it is read."""

    header: bool | None = None  # None for a corpus, which needs one and has no --no-header
    format: str | None = None  # as the user gave it
    is_tsv: bool = False  # by `format`, or else by the file's name
    has_optional_column: bool = False  # whether a row without a header may have one more cell

    def quoting(self, delimiter: str) -> Quoting:
        if self.format in _QUOTING:
            return _QUOTING[self.format]
        if delimiter == "\t" or (delimiter == UNSPLIT and self.is_tsv):
            return "either"
        return "quoted"


@dataclass(frozen=True)
class Layout:
    delimiter: str
    widths: range  # the numbers of cells that a row may have
    positions: Sequence[int]  # of the columns that were asked for
    header: Line | None = None
    names: Sequence[str] = ()  # the header's cells

    @cached_property
    def _is_spaced(self) -> bool:
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    def unspaced(self, cells: Sequence[str]) -> Sequence[str]:
        """Under a header that was typed as `id, text`, removes the space after each delimiter."""
        if not self._is_spaced:
            return cells
        return [cells[0], *(cell.removeprefix(" ") for cell in cells[1:])]


def read_layout(
    lines: Iterator[Line], columns: Sequence[str], options: TableOptions
) -> tuple[Layout | None, Iterator[Line]]:
    """Returns the layout, or None for an empty table, and the lines from the first row on."""
    if options.header is False:
        lines = dropwhile(lambda line: not line.text.strip(" \t,;"), lines)
    sample, lines = peek(lines, 1)
    if not sample:
        return None, lines
    if not header_delimiter(sample[0].text, columns):  # a pipe need not wait for more
        sample, lines = peek(lines, HEADER_WITHIN)
    if options.header is False:
        return _layout_without_header(sample, columns, options), lines
    header, delimiter = _find_header(sample, columns, options)
    names = line_cells(header.text, delimiter)
    positions = column_positions(header, names, columns)
    width = len(names)
    for title in sample[: sample.index(header)]:
        skip_title(title, header, delimiter, width, positions)
    rows = dropwhile(lambda line: line.number <= header.number, lines)
    return Layout(delimiter, range(width, width + 1), positions, header, names), rows


def _find_header(
    sample: list[Line], columns: Sequence[str], options: TableOptions
) -> tuple[Line, str]:
    """Returns the first line that names all the columns, and its delimiter."""
    delimiters: Sequence[str] = DELIMITERS
    if options.format not in (None, "tsv", "csv"):
        delimiters = [TABLE_FORMATS[options.format]]
    for line in sample:
        if delimiter := header_delimiter(line.text, columns, delimiters):
            return line, delimiter
    remedy = "choose one with --field, or for plain text give --format text"
    if options.header:
        remedy = (
            "if that is the header, make it and those names agree; if it is a row of "
            f"{', '.join(columns)}, give --no-header"
        )
    raise missing_header(sample[0], columns, remedy)


def _layout_without_header(
    sample: list[Line], columns: Sequence[str], options: TableOptions
) -> Layout:
    if header_delimiter(sample[0].text, columns):
        raise LmbucketError(
            f"{sample[0].place}: this is a header, since it names {', '.join(columns)}; leave out "
            "--no-header"
        )
    widest = len(columns) + 1 if options.has_optional_column else len(columns)
    widths = range(len(columns), widest + 1)
    delimiter = TABLE_FORMATS[options.format] if options.format else _only_delimiter(sample, widths)
    return Layout(delimiter, widths, range(len(columns)))


def _only_delimiter(sample: list[Line], widths: range) -> str:
    """Returns the delimiter that divides the first row, or refuses if none does or two do."""
    if "\t" in sample[0].text:  # commas and semicolons are common in text, and tabs are not
        return "\t"
    possible = [delimiter for delimiter in ",;" if _first_row_fits(sample, delimiter, widths)]
    if len(possible) > 1:
        raise LmbucketError(
            f"{sample[0].place}: commas or semicolons may divide this row; give --format csv for "
            "commas, or --format semicolon-csv"
        )
    if not possible:
        raise LmbucketError(
            f"{sample[0].place}: no tab, comma or semicolon divides this row into {widths[0]} "
            "cells; mend it, or add a header that names the columns and leave out --no-header"
        )
    return possible[0]


def _first_row_fits(sample: list[Line], delimiter: str, widths: range) -> bool:
    try:
        cells = unquoted_row(sample[0].text, (line.text for line in sample[1:]), delimiter)
    except csv.Error:
        return False
    return fits(cells, widths)
