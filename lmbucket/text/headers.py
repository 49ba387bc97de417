"""A table's header: which line it is, and where it puts each column."""

import re
from collections.abc import Sequence

from lmbucket.errors import LmbucketError, log
from lmbucket.text.cells import DELIMITERS, UNSPLIT, line_cells
from lmbucket.text.lines import Line
from lmbucket.text.normalisation import clean

HEADER_WITHIN = 20
_LONGEST_HEADER = 1_000_000


def column_name(cell: str) -> str:
    """Returns the spelling by which names are compared: `Sentence Good` gives sentence_good."""
    return re.sub("[ -]", "_", clean(cell).casefold())


def names_all(cells: Sequence[str], columns: Sequence[str]) -> bool:
    return set(map(column_name, columns)) <= set(map(column_name, cells))


def header_delimiter(
    text: str, columns: Sequence[str], delimiters: Sequence[str] = DELIMITERS
) -> str | None:
    """Returns the delimiter with which this line names all the columns, or None."""
    for delimiter in delimiters:
        cells = line_cells(text[:_LONGEST_HEADER], delimiter)
        if names_all(cells, columns):
            return delimiter if len(cells) > 1 else UNSPLIT
    return None


def column_positions(header: Line, cells: Sequence[str], columns: Sequence[str]) -> list[int]:
    positions = []
    for column in columns:
        alike = [at for at, cell in enumerate(cells) if column_name(cell) == column_name(column)]
        exact = [at for at in alike if clean(cells[at]).casefold() == clean(column).casefold()]
        if len(exact or alike) > 1:
            raise LmbucketError(f"{header.place}: two columns are named {column!r}; rename one")
        positions += exact or alike
    return positions


def skip_title(
    title: Line, header: Line, delimiter: str, width: int, positions: Sequence[int]
) -> None:
    """Passes over a line above the header with a notice, or refuses it if it could be a row."""
    filled = {at for at, cell in enumerate(line_cells(title.text, delimiter)) if cell.strip()}
    if filled.issuperset(positions) and len(filled) >= min(width, 2):
        raise LmbucketError(
            f"{title.place}: this may be a row or a title, and stands above the header on line "
            f"{header.number}; move a row below the header, or remove a title"
        )
    if filled:
        log.info("%s: skipped, above the header", title.place)


def missing_header(first: Line, columns: Sequence[str], remedy: str) -> LmbucketError:
    wanted = ", ".join(map(repr, columns))
    what = "the columns" if len(columns) > 1 else "a column"
    return LmbucketError(
        f"{first.place}: no header names {what} {wanted} "
        f"(the file begins {first.text[:200]!r}); {remedy}"
    )


def distinct_names(header: Sequence[str]) -> list[str]:
    """Returns a key for each column: its name, with its number added if blank or repeated."""
    written = {name.strip() for name in header}
    keys: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        key = name
        if not name.strip() or name in keys:
            key = f"{name.strip() or 'column'}_{number}"
            while key in keys or key in written:
                key += "_"
        keys[key] = None
    return list(keys)
