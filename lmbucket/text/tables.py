"""Rows of named columns, with their numbers as people write them: files of pairs."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.lines import Line, Record
from lmbucket.text.normalisation import clean
from lmbucket.text.reader import FORMATS, Reading, ReadOptions
from lmbucket.text.sources import place

TOTAL = re.compile(r"(grand )?total:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    values: dict[str, Any]
    path: Path
    number: int
    place: str


def _digits(value: Any) -> str:
    text = str(value).strip().lower().replace("\u2212", "-")
    return {"true": "1", "false": "0"}.get(text, text)


def is_number(value: Any) -> bool:
    return _NUMBER.fullmatch(_digits(value)) is not None


class _NumberColumn:
    """Reads one file's column, in which 1,000 is 1.0 only once a decimal comma has been seen."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decimal_comma = False

    def read(self, value: Any, line: Line) -> float:
        text = _digits(value)
        if not self._decimal_comma and _MAYBE_THOUSANDS.fullmatch(text):
            raise LmbucketError(
                f"{line.place}: {self._name} {value!r} is ambiguous; write "
                f"{text.replace(',', '.')} or {text.replace(',', '')}"
            )
        number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
        if math.isfinite(number):
            self._decimal_comma |= "," in text
            return number
        raise LmbucketError(
            f"{line.place}: {self._name} {value!r:.60} is not a finite number; write it in plain "
            "digits, as in 1 or -1234.5"
        )


def _refuse_totals(values: dict[str, Any], line: Line) -> None:
    texts = sorted(value.lower() for value in values.values() if isinstance(value, str))
    if len(texts) > 1 and TOTAL.fullmatch(texts[-1]) and not texts[-2]:
        raise LmbucketError(f"{line.place}: a row of totals; remove it")


def is_missing(value: Any) -> bool:
    """pandas writes NaN where others write null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _text(value: Any, column: str, line: Line, as_written: bool) -> str:
    if (
        is_missing(value)
        or isinstance(value, bool)
        or not isinstance(value, str | int | float | Decimal)
    ):
        raise LmbucketError(f"{line.place}: {column} {value!r:.60} is not text; make it a string")
    return str(value).strip() if as_written else clean(str(value))


def label_text(value: Any, column: str, line: Line) -> str:
    """Returns a label's name. That of a number or a boolean is as JSON would write it."""
    written = str(value).lower() if isinstance(value, bool) else value
    text = _text(written, column, line, as_written=False)
    if not text:
        raise LmbucketError(f"{line.place}: its {column} is empty; fill it in, or remove the row")
    return text


def read_rows(
    source: str | Path,
    columns: Sequence[str],
    *,
    numeric: Collection[str] = (),
    labels: Collection[str] = (),
    optional: Collection[str] = (),
    last_number: str | None = None,
    encoding: str | None = None,
    bad: BadRecords | None = None,
    header: bool = True,
    format: str | None = None,
    as_written: bool = False,
) -> Iterator[Row]:
    """Yields the rows of a table, of JSON or of Parquet.

    Values are floats in the `numeric` columns, and elsewhere text in NFC with single spaces. Text
    that is kept `as_written` loses only the white space at its ends. The columns of `labels` are
    never empty. An `optional` one that is absent or null is None.

    A header or JSON keys find the columns by name. In a table without a `header` they stand in this
    order, and a numeric column may follow them if `last_number` names it.
    """
    if format is not None:
        require_choice("format", format, [name for name in FORMATS if name != "text"])
    has_rows = False
    bad = bad or BadRecords()
    options = ReadOptions(encoding=encoding, format=format)
    last = [] if last_number is None else [last_number]
    reading = Reading(
        columns, options, bad, header, has_optional_column=bool(last), optional=optional
    )

    def value_of(name: str, cell: Any, line: Line, numbers: dict[str, _NumberColumn]) -> Any:
        if name in numbers:
            return numbers[name].read(cell, line)
        if name in labels:
            return label_text(cell, name, line)
        return (
            None if is_missing(cell) and name in optional else _text(cell, name, line, as_written)
        )

    for entries in reading.files(source):
        numbers = {name: _NumberColumn(name) for name in [*numeric, *last]}
        for record in entries:
            if not isinstance(record, Record) or not record.values:
                continue
            line = record.source
            try:
                cells = zip([*columns, *last], record.values, strict=False)
                values = {name: value_of(name, cell, line, numbers) for name, cell in cells}
                _refuse_totals(
                    {name: values[name] for name in values if name not in optional}, line
                )
            except LmbucketError as error:
                bad.meet(error)
                continue
            has_rows = True
            yield Row(values, line.path, line.number, line.place)
    if not has_rows:
        raise LmbucketError(f"{place(Path(source))} has no rows of {', '.join(columns)}; add some")
