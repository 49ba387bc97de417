"""TSV and CSV as spreadsheets and scripts write them: finds the layout, then yields cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from more_itertools import peekable

from lmbucket.errors import LmbucketError, log
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.lines import Line, Record, peek
from lmbucket.text.normalisation import clean

_DELIMITERS = ("\t", ";", ",")
_UNSPLIT = "\x1f"  # for a table of one column, whose commas are text
HEADER_WITHIN = 20
_BLANKS_AHEAD = 100
_MAX_LINES_IN_CELL = 100_000


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    width: int
    positions: Sequence[int]
    header: Line | None = None


def _reader(texts: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    if csv.field_size_limit() < limits.MAX_LINE_CHARACTERS:
        csv.field_size_limit(limits.MAX_LINE_CHARACTERS)
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)


def _parse_alone(text: str, delimiter: str) -> list[str] | None:
    """The cells of one line, or None if its quotes do not pair up."""
    if '"' not in text:
        return text.split(delimiter)
    try:
        return next(_reader(iter([text.rstrip(" ")]), delimiter))
    except csv.Error:
        return None


def _cells(text: str, delimiter: str) -> list[str]:
    return _parse_alone(text, delimiter) or text.split(delimiter)


def _name(cell: str) -> str:
    """So that `Sentence Good` names sentence_good."""
    return re.sub("[ -]", "_", clean(cell).casefold())


def _used_width(cells: list[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def header_delimiter(text: str, columns: Sequence[str]) -> str | None:
    """The delimiter with which this line names all the columns."""
    for delimiter in _DELIMITERS:
        names = [_name(cell) for cell in _cells(text[:1_000_000], delimiter)]
        if all(_name(column) in names for column in columns):
            return delimiter if len(names) > 1 else _UNSPLIT
    return None


def _header_layout(header: Line, delimiter: str, columns: Sequence[str]) -> _Layout:
    cells, positions = _cells(header.text, delimiter), []
    for column in columns:
        alike = [at for at, cell in enumerate(cells) if _name(cell) == _name(column)]
        exact = [at for at in alike if clean(cells[at]).casefold() == clean(column).casefold()]
        if len(exact or alike) > 1:
            raise LmbucketError(f"{header.place}: two columns are named {column!r}; rename one")
        positions += exact or alike
    return _Layout(delimiter, len(cells), positions, header)


def _find_layout(sample: list[Line], columns: Sequence[str]) -> _Layout:
    for at, line in enumerate(sample):
        if delimiter := header_delimiter(line.text, columns):
            layout = _header_layout(line, delimiter, columns)
            for title in sample[:at]:
                filled = sum(bool(cell.strip()) for cell in _cells(title.text, delimiter))
                if filled >= max(layout.width, 3):
                    raise LmbucketError(
                        f"{title.place}: a full row stands above the header "
                        f"on line {line.number}; remove it, or move it below"
                    )
                if filled:
                    log.info("%s: skipped, above the header", title.place)
            return layout
    first = sample[0]
    if len(columns) == 1:
        raise LmbucketError(
            f"{first.place}: no header names a column {columns[0]!r} (the "
            f"file begins {first.text[:80]!r}); choose one with --field, or give --format text"
        )
    _refuse_partial_header(first, columns)
    log.info("%s: not a header, so read as a row of %s", first.place, ", ".join(columns))
    splits = _splits(sample)
    best = max(splits, key=lambda each: [*map(_used_width, splits[each])].count(len(columns)))
    return _Layout(best, len(columns), range(len(columns)))


def _splits(sample: list[Line]) -> dict[str, list[list[str]]]:
    """The rows under each likely delimiter. Commas are also text, so tabs on all lines win."""
    likely = "\t" if all("\t" in line.text for line in sample) else _DELIMITERS
    return {each: [_cells(line.text, each) for line in sample] for each in likely}


def _has_further_column(
    sample: list[Line], columns: Sequence[str], fits: Callable[[str], object]
) -> bool:
    """Whether no header names `columns`, and most rows have one cell more, which `fits`."""
    if any(header_delimiter(line.text, columns) for line in sample):
        return False
    for split in _splits(sample).values():
        rows = list(filter(_used_width, split))
        longer = [cells for cells in rows if _used_width(cells) == len(columns) + 1]
        if 2 * sum(bool(fits(cells[len(columns)])) for cells in longer) > len(rows):
            return True
    return False


def _refuse_partial_header(first: Line, columns: Sequence[str]) -> None:
    """A row with only some of the names is a header that lacks a column, and no data."""
    for delimiter in _DELIMITERS:
        names = [_name(cell) for cell in _cells(first.text, delimiter)]
        absent = [column for column in columns if _name(column) not in names]
        if len(columns) - len(absent) > 1:
            missing = ", ".join(absent)
            raise LmbucketError(
                f"{first.place}: the header has no column {missing}; name the "
                f"columns {', '.join(columns)}"
            )


def _parse_quoted(line: Line, rest: peekable, delimiter: str, bad: BadRecords) -> list[str]:
    """A record whose quoted cell runs over several lines."""
    taken = deque[Line]()
    following = (more.text + "\n" for more in _noting(islice(rest, _MAX_LINES_IN_CELL), taken))
    try:
        return next(_reader(chain([line.text + "\n"], following), delimiter))
    except csv.Error as error:
        bad.meet(
            LmbucketError(
                f"{line.place}: a quoted cell is not closed properly ({error}); "
                'put the whole cell in quotes, and write a quote inside it as ""'
            )
        )
        rest.prepend(*taken)  # they are rows of their own
        return []


def _parse(
    line: Line, rest: peekable, layout: _Layout, strict_quotes: bool, bad: BadRecords
) -> list[str]:
    cells = _parse_alone(line.text, layout.delimiter)
    if cells is not None and (strict_quotes or len(cells) == layout.width):
        return cells
    # Most TSV is written without quoting, so there a stray quote is text, if the row is whole.
    plain = line.text.split(layout.delimiter)
    if not strict_quotes and len(plain) == layout.width:
        if cells is not None or not re.fullmatch(r'"[^"]*', plain[-1].replace('""', "")):
            return plain
        following = next((each for each in rest[:_BLANKS_AHEAD] if each.text.strip()), None)
        if not following or following.text.count(layout.delimiter) == layout.width - 1:
            return plain
    return cells or _parse_quoted(line, rest, layout.delimiter, bad)


def _noting(lines: Iterator[Line], seen: deque[Line]) -> Iterator[Line]:
    for line in lines:
        seen.append(line)
        yield line


def table_records(
    lines: Iterator[Line],
    columns: Sequence[str],
    bad: BadRecords,
    tabs: bool = False,
    further: tuple[str, Callable[[str], object]] | None = None,
    keeps_blanks: bool = False,
) -> Iterator[Record]:
    """Each row's cells under `columns`, which without a header are all cells.

    `tabs` says that a table of one column is TSV; in wider ones the delimiter shows it. `further`
    names a column that may follow those without a header, and has a test for its cells. If it
    `keeps_blanks`, an empty row of a table of one column is a record, as a blank line of text is.
    """
    sample, lines = peek(lines, 1)
    if not sample:
        return
    if not header_delimiter(sample[0].text, columns):  # a pipe need not wait for more
        sample, lines = peek(lines, HEADER_WITHIN)
        if further and _has_further_column(sample, columns, further[1]):
            columns = [*columns, further[0]]
    layout = _find_layout(sample, columns)
    strict_quotes = not (layout.delimiter == "\t" or (layout.delimiter == _UNSPLIT and tabs))
    title = layout.header.text if layout.header else None
    header, seen = title and _cells(title, layout.delimiter), deque[Line]()
    rest = peekable(_noting(lines, seen))
    for line in rest:
        while seen[0].number < line.number:
            seen.popleft()
        if layout.header and line.number <= layout.header.number:
            continue
        cells, values = _parse(line, rest, layout, strict_quotes, bad), []
        used = _used_width(cells)
        if cells == header:
            log.info("%s: skipped, the header again", line.place)
        elif used and (used > layout.width or len(cells) < layout.width):
            bad.meet(_wrong_width(line, max(used, min(len(cells), layout.width)), layout, columns))
        elif used:
            values = [cells[position] for position in layout.positions]
            if breaks := sum(cell.count("\n") for cell in cells):
                line = line._replace(text="\n".join(own.text for own in islice(seen, breaks + 1)))
        if cells != header and (used or not cells or (keeps_blanks and layout.width == 1)):
            yield Record(values, line, title)


def _wrong_width(line: Line, found: int, layout: _Layout, columns: Sequence[str]) -> LmbucketError:
    if layout.header:
        expected = f"the header on line {layout.header.number} has {layout.width}"
        remedy = f"mend the row, and put quotes round a cell that holds {layout.delimiter!r}"
    else:
        expected = f"{layout.width} are needed ({', '.join(columns)})"
        remedy = "mend the row; a title row or further columns need a header with those names"
    cells = "1 cell" if found == 1 else f"{found} cells"
    return LmbucketError(f"{line.place}: {cells}, where {expected}; {remedy}")
