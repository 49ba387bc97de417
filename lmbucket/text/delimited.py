"""Reads the rows of a TSV or CSV file as records."""

from collections.abc import Collection, Iterator, Sequence

from lmbucket.errors import LmbucketError, log
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.cells import RowSplitter, fits, used_width
from lmbucket.text.headers import column_name, column_positions, distinct_names, names_all
from lmbucket.text.layouts import Layout, TableOptions, read_layout
from lmbucket.text.lines import Line, Record


class _RepeatedHeaders:
    """Joined tables repeat their header. In a table of one column, that word is a row."""

    def __init__(self, layout: Layout) -> None:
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
    options: TableOptions,
    *,
    keeps_blanks: bool = False,
    whole_records: bool = False,
    optional: Collection[str] = (),
) -> Iterator[Record]:
    """Yields each row's cells under `columns`, and then its optional cell, if it has one.

    With `keeps_blanks`, an empty row of a table of one column is a record, as a blank line is.
    A column that is `optional` gives None unless the header names it.
    """
    required = [column for column in columns if column not in optional]
    layout, lines = read_layout(lines, required, options)
    if layout is None:
        return
    positions = dict(zip(required, layout.positions, strict=True))
    for column in optional:
        if layout.header and names_all(layout.names, [column]):
            (positions[column],) = column_positions(layout.header, layout.names, [column])
    header = layout.header.text if layout.header else None
    keys = distinct_names(layout.unspaced(layout.names))
    repeated_headers = _RepeatedHeaders(layout)
    quoting = options.quoting(layout.delimiter)
    for line, cells in RowSplitter(lines, layout.delimiter, layout.widths, quoting, bad):
        if cells is None:
            yield Record([], line, header)
        elif not (width := used_width(cells)):
            if keeps_blanks and layout.widths[-1] == 1:
                yield Record([], line, header)
        elif not fits(cells, layout.widths):
            bad.meet(_wrong_width(line, cells, layout, required))
            yield Record([], line, header)
        elif not repeated_headers.skips(line, cells):
            row = layout.unspaced(cells)
            values = [row[positions[name]] if name in positions else None for name in columns]
            values += row[layout.widths[0] : width]
            named_cells = dict(zip(keys, row, strict=False)) if whole_records else None
            yield Record(values, line, header, named_cells)


def _wrong_width(
    line: Line, cells: list[str], layout: Layout, columns: Sequence[str]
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
