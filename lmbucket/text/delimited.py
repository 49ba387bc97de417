"""The records of a TSV or CSV file. Its header, or the caller, says where the columns are."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from lmbucket.errors import LmbucketError, log
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.cells import (
    DELIMITERS,
    UNSPLIT,
    Quoting,
    RowSplitter,
    fits,
    line_cells,
    unquoted_row,
    used_width,
)
from lmbucket.text.headers import (
    HEADER_WITHIN,
    column_name,
    column_positions,
    distinct_names,
    header_delimiter,
    missing_header,
    skip_title,
)
from lmbucket.text.lines import Line, Record, peek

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
class TableForm:
    """What is known of a table before it is read."""

    header: bool | None = None  # None for a corpus, which needs one and has no --no-header
    format: str | None = None  # as the user gave it
    is_named_tsv: bool = False
    has_optional_column: bool = False  # whether a row without a header may have one more cell


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    widths: range
    positions: Sequence[int]
    header: Line | None = None
    names: Sequence[str] = ()


def _layout_from_header(sample: list[Line], columns: Sequence[str], form: TableForm) -> _Layout:
    delimiters: Sequence[str] = DELIMITERS
    if form.format not in (None, "tsv", "csv"):
        delimiters = [TABLE_FORMATS[form.format]]
    for at, header in enumerate(sample):
        if delimiter := header_delimiter(header.text, columns, delimiters):
            names = line_cells(header.text, delimiter)
            positions, width = column_positions(header, names, columns), len(names)
            for title in sample[:at]:
                skip_title(title, header, delimiter, width, positions)
            return _Layout(delimiter, range(width, width + 1), positions, header, names)
    remedy = "choose one with --field, or for plain text give --format text"
    if form.header:
        remedy = (
            "if that is the header, make it and those names agree; if it is a row of "
            f"{', '.join(columns)}, give --no-header"
        )
    raise missing_header(sample[0], columns, remedy)


def _first_row_fits(sample: list[Line], delimiter: str, widths: range) -> bool:
    try:
        cells = unquoted_row(sample[0].text, (line.text for line in sample[1:]), delimiter)
    except csv.Error:
        return False
    return fits(cells, widths)


def _delimiter_without_header(sample: list[Line], widths: range, form: TableForm) -> str:
    if form.format:
        return TABLE_FORMATS[form.format]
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


def _layout_without_header(sample: list[Line], columns: Sequence[str], form: TableForm) -> _Layout:
    widths = range(len(columns), len(columns) + 1 + form.has_optional_column)
    if header_delimiter(sample[0].text, columns):
        raise LmbucketError(
            f"{sample[0].place}: this is a header, since it names {', '.join(columns)}; leave out "
            "--no-header"
        )
    return _Layout(_delimiter_without_header(sample, widths, form), widths, range(len(columns)))


def _quoting(layout: _Layout, form: TableForm) -> Quoting:
    if form.format in _QUOTING:
        return _QUOTING[form.format]
    is_said_to_be_tsv = form.format == "tsv" if form.format else form.is_named_tsv
    is_tsv = layout.delimiter == "\t" or (layout.delimiter == UNSPLIT and is_said_to_be_tsv)
    return "either" if is_tsv else "quoted"


class _RepeatedHeaders:
    """Joined tables repeat their header. In a table of one column, that word is a row."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self._names = list(map(column_name, layout.names))
        self._longest = max(map(len, layout.names), default=0)

    def skips(self, line: Line, cells: list[str]) -> bool:
        if len(self._names) < 2 or len(cells) != len(self._names):
            return False
        first = cells[self._layout.positions[0]]  # one cell tells most rows from a header
        if len(first.strip()) > self._longest or column_name(first) not in self._names:
            return False
        if list(map(column_name, cells)) == self._names:
            log.info("%s: skipped, the header again", line.place)
            return True
        if sorted(map(column_name, cells)) == sorted(self._names):
            raise LmbucketError(
                f"{line.place}: the header again, with its columns in another order; keep each "
                "table in a file of its own, and name their folder"
            )
        return False


def table_records(
    lines: Iterator[Line],
    columns: Sequence[str],
    bad: BadRecords,
    form: TableForm,
    *,
    keeps_blanks: bool = False,
    whole_records: bool = False,
) -> Iterator[Record]:
    """Each row's cells under `columns`, and then its optional cell, if it has one.

    If it `keeps_blanks`, an empty row of a table of one column is a record, as a blank line is.
    """
    if form.header is False:
        lines = dropwhile(lambda line: not line.text.strip(" \t,;"), lines)
    sample, lines = peek(lines, 1)
    if not sample:
        return
    if not header_delimiter(sample[0].text, columns):  # a pipe need not wait for more
        sample, lines = peek(lines, HEADER_WITHIN)
    find_layout = _layout_without_header if form.header is False else _layout_from_header
    layout = find_layout(sample, columns, form)
    # Under a header that was typed as `id, text`, the space belongs to the delimiter.
    is_spaced = len(layout.names) > 1 and all(name[:1] == " " for name in layout.names[1:])
    header, keys = None, distinct_names(_unspaced(layout.names) if is_spaced else layout.names)
    if layout.header:
        header, header_number = layout.header.text, layout.header.number
        lines = dropwhile(lambda line: line.number <= header_number, lines)
    repeated_headers = _RepeatedHeaders(layout)
    rows = RowSplitter(lines, layout.delimiter, layout.widths, _quoting(layout, form), bad)
    for line, cells in rows:
        if cells is None:
            yield Record([], line, header)
        elif not (used := used_width(cells)):
            if keeps_blanks and layout.widths[-1] == 1:
                yield Record([], line, header)
        elif not fits(cells, layout.widths):
            bad.meet(_wrong_width(line, cells, layout, columns))
            yield Record([], line, header)
        elif not repeated_headers.skips(line, cells):
            cells = _unspaced(cells) if is_spaced else cells
            values = [cells[position] for position in layout.positions]
            values += cells[layout.widths[0] : used]
            if whole_records:
                yield Record(values, line, header, dict(zip(keys, cells, strict=False)))
            else:
                yield Record(values, line, header)


def _unspaced(cells: Sequence[str]) -> list[str]:
    return [cells[0], *(cell.removeprefix(" ") for cell in cells[1:])]


def _wrong_width(
    line: Line, cells: list[str], layout: _Layout, columns: Sequence[str]
) -> LmbucketError:
    width = layout.widths[0]
    if layout.header:
        expected = f"the header on line {layout.header.number} has {width}"
        remedy = f"mend the row, and put quotes round a cell that holds {layout.delimiter!r}"
    else:
        expected = f"{width} are needed ({', '.join(columns)})"
        remedy = "mend the row; a title row or further columns need a header with those names"
    count = max(used_width(cells), min(len(cells), width))
    counted = "1 cell" if count == 1 else f"{count} cells"
    return LmbucketError(f"{line.place}: {counted}, where {expected}; {remedy}")
