"""The records of a JSON array, as a stream: it may be one line of any length."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ijson
import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.json_lines import json_fields
from lmbucket.text.lines import Line, Record, require_few_blanks
from lmbucket.text.sources import place

_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
_DEPTH_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def as_json_line(record: Any) -> str:
    return _ENCODER.encode(record).decode()


class _Builder:
    """Makes an array's elements from the parser's events.

    ijson's own takes memory by the square of the depth, and has no limit on it.
    """

    def __init__(self) -> None:
        self._inner, self._depth, self._containers = ijson.ObjectBuilder(), 0, 0

    def finished(self, events: list[tuple[str, Any]], where: Callable[[], str]) -> Iterator[Any]:
        for event, value in events:
            step = _DEPTH_STEPS.get(event, 0)
            is_outermost = self._depth == (step < 0)
            self._depth += step
            self._containers += step > 0
            if self._depth > limits.MAX_JSON_DEPTH or self._containers > limits.MAX_JSON_CONTAINERS:
                raise LmbucketError(
                    f"{where()}: a record is over the limit of {limits.MAX_JSON_CONTAINERS:,} "
                    f"arrays and objects, or is nested {limits.MAX_JSON_DEPTH:,} deep; split it"
                )
            if not is_outermost:
                self._inner.event(event, value)
                if self._depth == 1:
                    yield self._inner.value
                    self._containers = 0
        events.clear()


def _elements(pieces: Iterator[str], path: Path, number: int) -> Iterator[tuple[Any, int]]:
    """Each with the line that it ends on."""
    events, builder = ijson.sendable_list(), _Builder()
    parser = ijson.basic_parse_coro(events)
    held: list[str] = []
    sent = size = 0  # since the last element
    last = number

    def where() -> str:
        return place(path, number)

    try:
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size > limits.MAX_LINE_CHARACTERS:
                raise LmbucketError(
                    f"{where()}: a record is over the limit of {limits.MAX_LINE_CHARACTERS:,} "
                    "characters; split it"
                )
            require_few_blanks(number - last, path, number)
            # The parser scans an unfinished string again for each part, so the parts must grow.
            if piece[-1] == "\n" or size >= 2 * sent:
                parser.send("".join(held).encode())
                held, sent = [], size
                for element in builder.finished(events, where):
                    yield element, number
                    sent, size, last = 0, 0, number
            number += piece[-1] == "\n"
        parser.send("".join([*held, " "]).encode())
        parser.close()
        yield from ((element, number) for element in builder.finished(events, where))
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).removeprefix("b'").replace("\\n", "\n").partition("\n")[0]
        raise LmbucketError(
            f"{place(path, number)}: broken JSON ({cause}); mend it, since an array cannot be read "
            "past that"
        ) from error


def array_elements(pieces: Iterator[str], path: Path, first: int) -> Iterator[tuple[Any, str]]:
    """Each with its place, for messages."""
    for number, (element, line) in enumerate(_elements(pieces, path, first), 1):
        yield element, f"{place(path, line)}, record {number}"


def array_records(
    pieces: Iterator[str], path: Path, first: int, names: Sequence[str], bad: BadRecords
) -> Iterator[Record]:
    """Numbered from 1. A bare string stands for a record of one field."""
    for number, (element, where) in enumerate(array_elements(pieces, path, first), 1):
        values, raw = [], ""
        try:
            is_bare = isinstance(element, str) and len(names) == 1
            values, raw = (
                [element] if is_bare else json_fields(element, names, where),
                as_json_line(element),
            )
        except RecursionError:
            bad.meet(LmbucketError(f"{where}: JSON nested past Python's limit; flatten it"))
        except LmbucketError as error:
            bad.meet(error)
        yield Record(values, RecordLine(raw, path, number))


class RecordLine(Line):
    """A record that had no line of its own, written as JSON Lines would have it."""

    @property
    def place(self) -> str:
        return f"{place(self.path)}, record {self.number}"
