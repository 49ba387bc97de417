"""The one reader: records, or a text for each, whatever the format, compression and encoding."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from lmbucket.errors import LmbucketError, log, require_choice, unknown_choice
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.cells import UNSPLIT
from lmbucket.text.delimited import table_records
from lmbucket.text.headers import header_delimiter
from lmbucket.text.json_arrays import array_records
from lmbucket.text.json_lines import json_line_records, looks_like_json
from lmbucket.text.layouts import TABLE_FORMATS, TableOptions
from lmbucket.text.lines import (
    Line,
    Record,
    codec_name,
    file_pieces,
    require_few_blanks,
    whole_lines,
)
from lmbucket.text.parquet import is_parquet, parquet_records
from lmbucket.text.sources import COMPRESSED_SUFFIXES, data_files, place
from lmbucket.text.units import TextUnit, in_units

FORMATS = ("text", "jsonl", "json", "parquet", *TABLE_FORMATS)
_FORMAT_OF_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".csv": "csv",
    ".parquet": "parquet",
}
_MOST_OPENING_PIECES = 9  # that are read to tell a JSON array from other text
Entries = Iterator[Line | Record]  # lines, where the file is plain text


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read input files."""

    field: str = "text"
    """The JSON field or table column that holds the text."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark, if not UTF-8; for example cp1252."""
    format: str | None = None
    """text, jsonl, json (an array), tsv, csv or parquet, where a file's name does not say; or
    plain-tsv, quoted-tsv or semicolon-csv, where a table has two readings."""
    skip_bad_records: bool = False
    """Go on past records that cannot be read. They are counted, and the first few are named."""

    def __post_init__(self) -> None:
        codec_name(self.encoding)
        if self.format is not None and self.format not in FORMATS:
            raise unknown_choice("format", self.format, FORMATS)


@dataclass(frozen=True, kw_only=True)
class UnitOptions(ReadOptions):
    unit: TextUnit | None = None
    """What one text of a plain file is (default: a line, or what the tokenizer was made with)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unit is not None:
            require_choice("unit", self.unit, get_args(TextUnit))


def plain_suffix(path: Path) -> str:
    """Returns the suffix in lower case, before any that says how the file is compressed."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def named_format(path: Path) -> str | None:
    """Returns the format that a file's name promises, compressed or not."""
    return _FORMAT_OF_SUFFIX.get(plain_suffix(path))


def _read_opening(first: str, pieces: Iterator[str]) -> list[str]:
    """Returns `first` and the next pieces, until they hold more than "[", "{" and white space."""
    opening = [first] if first else []
    while len(opening) < _MOST_OPENING_PIECES:
        if not "".join(opening).replace("[", "", 1).replace("{", "", 1).isspace():
            break
        piece = next(pieces, None)
        if piece is None:
            break
        opening.append(piece)
    return opening


def _is_json_array(opening: str, kind: str | None) -> bool:
    """Returns whether a file that begins so is a JSON array.

    Outside a JSON file, only an array of objects counts, since prose may begin with a bracket.
    """
    if kind == "text" or not opening.lstrip().startswith("["):
        return False
    return kind == "json" or looks_like_json(opening)


@dataclass(frozen=True)
class Reading:
    """Reads the named `fields` of each record, from files of any format."""

    fields: Sequence[str]
    options: ReadOptions
    bad: BadRecords
    header: bool | None = None  # whether tables have one; None where plain text may be given too
    has_optional_column: bool = False  # whether a row without a header may have one more cell
    keeps_blanks: bool = False  # whether an empty row of a table of one column is a record
    unit: TextUnit = "line"
    whole_records: bool = False  # whether they are to be written again, with all their fields
    # The fields that a record may lack, which are then None. A table needs the first in any case.
    optional: Collection[str] = ()
    has_tables: bool = True  # if not, every file but JSON and Parquet gives its lines

    def files(self, source: str | Path, without: Collection[Path] = ()) -> Iterator[Entries]:
        """Yields each file's entries. An empty file is an error, unless its folder has others."""
        paths = data_files(source, without)
        has_entries = False
        for path in paths:
            entries = in_units(chain.from_iterable(self._parts(path)), self.unit)
            if (first := next(entries, None)) is not None:
                has_entries = True
                yield chain([first], entries)
            elif len(paths) > 1:
                log.warning("%s is empty", path)
        if not has_entries:
            empty = place(paths[0], 1) if len(paths) == 1 else f"every file in {source}"
            raise LmbucketError(f"{empty}: the file is empty or has no rows; check the path")
        self.bad.conclude(place(Path(source)))

    def _parts(self, path: Path) -> Iterator[Entries]:
        """Yields a file's entries in runs: each leading blank line, and then all the rest."""
        kind = self.options.format or named_format(path)
        if kind == "parquet" or (self.options.format is None and is_parquet(path)):
            yield parquet_records(path, self.fields, self.whole_records, self.optional)
            return
        pieces = file_pieces(path, self.options.encoding, self.bad)
        number = 1
        first = next(pieces, "")
        while first.isspace() and first.endswith("\n"):
            require_few_blanks(number, path, number)
            if kind in (None, "text", "jsonl"):  # at once, for a writer who waits for the answer
                yield iter([Line(first[:-1], path, number)])
            number += 1
            first = next(pieces, "")
        opening = _read_opening(first, pieces)
        pieces = chain(opening, pieces)
        if _is_json_array("".join(opening), kind):
            yield array_records(pieces, path, number, self.fields, self.bad, self.optional)
            return
        if self.options.format is None and looks_like_json(first):
            kind = "jsonl"
        elif not self.has_tables and kind not in ("json", "jsonl"):
            kind = "text"
        elif not kind:
            kind = self._text_or_table(Line(first.rstrip("\n"), path, number))
        if kind == "text" and self.unit == "file" and first:
            # With one more line end, the lines join to the very text, however the file ends.
            pieces = chain(pieces, ["\n"])
        yield self._entries(whole_lines(pieces, path, number), kind)

    def _entries(self, lines: Iterator[Line], kind: str) -> Entries:
        if kind == "text":
            return lines
        if kind in ("json", "jsonl"):
            return json_line_records(lines, self.fields, self.bad, self.optional)
        options = TableOptions(
            header=self.header,
            format=self.options.format,
            is_tsv=kind == "tsv",
            has_optional_column=self.has_optional_column,
        )
        return table_records(
            lines,
            self.fields,
            self.bad,
            options,
            keeps_blanks=self.keeps_blanks,
            whole_records=self.whole_records,
            optional=[name for name in self.fields[1:] if name in self.optional],
        )

    def _text_or_table(self, first: Line) -> str:
        """Returns the format of a file that is not JSON, and whose name promises none."""
        if self.header is not None:
            return "tsv"
        required = [
            self.fields[0],
            *(name for name in self.fields[1:] if name not in self.optional),
        ]
        delimiter = header_delimiter(first.text[:10_000], required)
        table = "tsv" if delimiter == "\t" else "csv"
        if required != [ReadOptions.field]:
            # Only a table has the fields that were asked for, but a run may read text beside it.
            return table if delimiter or plain_suffix(first.path) != ".txt" else "text"
        is_prose = delimiter in (",", ";") and f"{delimiter} " in first.text
        if delimiter and not is_prose:
            columns = "one column" if delimiter == UNSPLIT else "several columns"
            raise LmbucketError(
                f"{first.place}: {first.text[:80]!r} may be a sentence, or the header of a table "
                f"of {columns}; give --format text or --format {table}"
            )
        return "text"

    def texts(self, record: Record) -> Sequence[str]:
        """Returns a record's values, which must be strings. A blank or bad one gives blanks."""
        for name, value in zip(self.fields, record.values, strict=False):
            if not isinstance(value, str):
                self.bad.meet(_not_text(record.source, name, value))
                return [""] * len(self.fields)
        return record.values or [""] * len(self.fields)


def _not_text(source: Line, name: str, value: Any) -> LmbucketError:
    return LmbucketError(
        f"{source.place}: field {name!r} is {value!r:.60}, not text; make it a string, or choose "
        "another with --field"
    )


def text_reading(options: ReadOptions, *more_fields: str, **settings: Any) -> Reading:
    """Returns a `Reading` of the text's field and `more_fields`, with these further settings."""
    fields = [options.field, *more_fields]
    bad = BadRecords(options.skip_bad_records)
    return Reading(fields, options, bad, **settings)


def read_texts(source: str | Path, options: ReadOptions = ReadOptions()) -> Iterator[Line]:
    """Yields a text for each line, JSON record or table row as it arrives, blank or not."""
    reading = text_reading(options)
    for entry in chain.from_iterable(reading.files(source)):
        if isinstance(entry, Line):
            yield entry
        else:
            yield entry.source._replace(text=reading.texts(entry)[0])
