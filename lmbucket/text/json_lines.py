"""JSON with errors that name their place, and records from JSON Lines."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.lines import Line, Record
from lmbucket.text.normalisation import has_half_surrogate


def decode_json(text: str, place: object, **options: Any) -> Any:
    """Parses `text`; `place` names it in an error. `options` are those of `json.loads`."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}" if "\n" in text.strip() else f"column {error.colno}"
        cause = error.msg.removesuffix(" at")
        raise LmbucketError(f"{place}: broken JSON ({cause} at {where}); mend it") from error
    except RecursionError as error:
        raise LmbucketError(f"{place}: JSON nested past Python's limit; flatten it") from error
    except ValueError as error:  # such as a number of thousands of digits
        raise LmbucketError(f"{place}: broken JSON ({error}); mend it") from error


def looks_like_json(text: str) -> bool:
    """Returns whether a line begins as an object does. It may be broken further on."""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text) is not None


def missing_field(where: str, name: str, present: Iterable[str], is_only: bool) -> LmbucketError:
    remedy = "add it, or choose another with --field" if is_only else "add it"
    listed = ", ".join(map(repr, islice(present, 20))) or "none"
    return LmbucketError(f"{where}: no field {name!r} (it has {listed:.300}); {remedy}")


def json_fields(
    record: Any, names: Sequence[str], where: str, optional: Collection[str] = ()
) -> list[Any]:
    """Returns the named fields' values. One that is `optional` and absent is None."""
    if not isinstance(record, dict):
        raise LmbucketError(f"{where}: not a whole JSON object; write one object for each record")
    for name in names:
        if name not in record and name not in optional:
            raise missing_field(where, name, record, len(names) - len(optional) == 1)
        value = record.get(name)
        if isinstance(value, str) and has_half_surrogate(value):
            raise LmbucketError(f"{where}: {name!r} holds half of a surrogate pair; remove it")
    # An escaped byte-order mark gets past the decoder.
    return [
        field.replace("\ufeff", "") if isinstance(field, str) else field
        for field in map(record.get, names)
    ]


def json_line_records(
    lines: Iterable[Line], names: Sequence[str], bad: BadRecords, optional: Collection[str] = ()
) -> Iterator[Record]:
    for line in lines:
        values = []
        text = line.text.strip()
        try:
            if text:
                where = line.place
                # A lone bracket is a line of indented JSON, which is no whole object.
                record = None if text in ("[", "{", "[{") else decode_json(text, where)
                values = json_fields(record, names, where, optional)
        except LmbucketError as error:
            bad.meet(error)
        yield Record(values, line)
