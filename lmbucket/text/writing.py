"""Writes records again, so that they read back the same."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import Line, Record
from lmbucket.text.reader import Reading
from lmbucket.text.units import PlainRecord

_TEXT = "plain text"
_JSON = "JSON"


class Copy(NamedTuple):
    written: str
    form: str  # records of one form can stand in one file
    header: str | None
    document: int


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def json_object(text: str, read: Line | Record | None, reading: Reading) -> str:
    """Returns the record that `text` came from as a line of JSON. A JSON object stays as it was."""
    name = reading.fields[0]
    if isinstance(read, PlainRecord) and reading.unit == "file":
        return _json({"file": str(read.source.path), name: text})
    if not isinstance(read, Record) or isinstance(read, PlainRecord):
        return _json({name: text})
    if read.header is not None:
        return _json(read.columns)
    written = read.source.text.strip()
    return written if written.startswith("{") else _json({name: text})


def with_field(record: str, name: str, value: Any, where: str) -> str:
    """Adds a field to a JSON object. The others are not encoded again, which could round them."""
    if name in decode_json(record, where):
        raise LmbucketError(f"{where} has a field {name!r} already; choose another name")
    return f"{record[:-1]},{_json(name)}:{_json(value)}}}"


class Copier:
    """Makes a `Copy` of each text in turn. `document` is any value that tells documents apart.

    `as_json` makes each an object, and `with_columns` keeps a table's rows and not just their text.
    """

    def __init__(self, reading: Reading, as_json: bool = False, with_columns: bool = True) -> None:
        self._reading = reading
        self._as_json = as_json
        self._with_columns = with_columns
        self._documents = 0
        self._last_document: object = None

    def __call__(self, text: str, read: Line | Record | None, document: object) -> Copy:
        if document != self._last_document:
            self._documents += 1
        self._last_document = document
        form = self._form(text, read)
        if form == _JSON:
            return Copy(json_object(text, read, self._reading), form, None, self._documents)
        if form != _TEXT:
            assert isinstance(read, Record)
            return Copy(read.source.text, form, read.header, self._documents)
        if isinstance(read, PlainRecord) or "\n" in text:
            self._documents += 2  # so that its number differs from both its neighbours'
            return Copy(text, form, None, self._documents - 1)
        return Copy(text, form, None, self._documents)

    def _form(self, text: str, read: Line | Record | None) -> str:
        if self._as_json:
            return _JSON
        if isinstance(read, PlainRecord):
            return _JSON if self._reading.unit == "file" else _TEXT
        if not isinstance(read, Record):
            return _JSON if "\n" in text or "\r" in text else _TEXT
        if read.header is None:
            return _JSON
        if self._with_columns:
            return f"a table headed {read.header!r:.80}"
        return _TEXT if self._reading.unit == "line" else _JSON


def copied_lines(copies: Iterable[Copy]) -> Iterator[str]:
    """Yields the copies after their table's header, or with a blank line between documents."""
    last: Copy | None = None
    for copy in copies:
        if last is None:
            if copy.header is not None:
                yield copy.header
        elif copy.form != last.form:
            raise LmbucketError(
                f"the input has both {last.form} and {copy.form}, which cannot be printed as one "
                "file; give each kind apart, or add --annotate FIELD, which prints all as JSON"
            )
        elif copy.form == _TEXT and copy.document != last.document:
            yield ""
        yield copy.written
        last = copy
