"""From bytes to numbered lines. All text that lmbucket reads is decoded here."""

import codecs
import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.signatures import SIGNATURE_BYTES, decompressed, other_document
from lmbucket.text.sources import STDIN, data_files, place

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_PIECE = 1 << 16  # characters

# No decoder gives half a surrogate pair, so one can stand for bad bytes until their line is known.
_BAD_BYTES = "\udcff"
_MARK, _SWAPPED_MARK = "\ufeff", "\ufffe"
codecs.register_error("lmbucket", lambda error: (_BAD_BYTES, error.end))


class Line(NamedTuple):
    text: str
    path: Path
    number: int

    @property
    def place(self) -> str:
        return place(self.path, self.number)


class Record(NamedTuple):
    """A JSON record or a table's row. `values` is empty for one that is blank, or was skipped."""

    values: Sequence[Any]  # of the fields that were asked for
    source: Line  # all of it as it was written, with the number of its first line
    header: str | None = None  # its table's
    columns: Mapping[str, str] | None = None  # a row's cells, if whole records are read


def codec_name(encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")  # also refuses codecs that are not for text, as base64
        return codecs.lookup(encoding or "utf-8").name
    except (LookupError, ValueError) as error:
        raise LmbucketError(
            f"unknown --encoding {encoding!r}; use a name such as utf-8, cp1252 or utf-16-le"
        ) from error


def _open_text(path: Path, encoding: str, stack: ExitStack) -> tuple[io.TextIOWrapper, str]:
    """Returns the open file, and the encoding that its first bytes suggest."""
    if path != STDIN:
        source: Any = stack.enter_context(path.open("rb"))
    elif sys.stdin is None:
        raise LmbucketError("standard input is closed; name a file instead")
    else:  # a notebook's has no buffer
        source = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
        source = source if hasattr(source, "peek") else io.BufferedReader(source)
    unpacked: Any = decompressed(source)
    head = unpacked.peek(SIGNATURE_BYTES)
    if problem := other_document(head):
        raise LmbucketError(f"{place(path, 1)}: this is {problem}")
    guess = json.detect_encoding(head)
    file = io.TextIOWrapper(unpacked, guess if guess in _MARKED else encoding, "lmbucket")
    stack.callback(file.detach)  # or it would close standard input
    return file, guess


def _unreadable(where: str, codec: str, guess: str, is_binary: bool) -> LmbucketError:
    if guess.endswith(("-le", "-be")) and guess != codec:
        return LmbucketError(
            f"{where}: binary data, or {guess} text without a byte-order mark; for that, give "
            f"--encoding {guess}"
        )
    if is_binary:
        return LmbucketError(
            f"{where}: binary data, not text; remove it, or for UTF-16 without a byte-order mark "
            "give --encoding utf-16-le or utf-16-be"
        )
    return LmbucketError(
        f"{where}: not {codec} text (a binary file, or another encoding); save it as UTF-8, or "
        "name its encoding, as in --encoding cp1252"
    )


def file_pieces(
    path: Path, encoding: str | None, bad: BadRecords | None = None, *, keeps_marks: bool = False
) -> Iterator[str]:
    """Yields lines with their "\\n", long ones in parts. A bad piece that is skipped holds a NUL.

    Joined files have byte-order marks in their middle, which are removed unless it `keeps_marks`.
    """
    number = 1
    codec = codec_name(encoding)
    last_bad = 0
    try:
        with ExitStack() as stack:
            file, guess = _open_text(path, codec, stack)
            while text := file.readline(_PIECE):
                if not (keeps_marks or text.isascii()):
                    # What follows a swapped mark is in the other byte order.
                    text = text.replace(_MARK, "").replace(_SWAPPED_MARK, _BAD_BYTES)
                if "\0" in text or _BAD_BYTES in text:
                    if number > last_bad:
                        error = _unreadable(place(path, number), file.encoding, guess, "\0" in text)
                        (bad or BadRecords()).meet(error)
                    text = text.replace(_BAD_BYTES, "\0")
                    last_bad = number
                if text:
                    number += text[-1] == "\n"  # a long line's earlier pieces share its number
                    yield text
    except (LmbucketError, MemoryError):
        raise
    except UnicodeError as error:
        raise _unreadable(place(path, number), codec, codec, is_binary=False) from error
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise LmbucketError(
                f"cannot read {place(path)}: {error.strerror}; check the path and its permissions"
            ) from error
        raise LmbucketError(
            f"{place(path, number)}: the compressed data is cut short or damaged ({error}); "
            "copy or download the file again"
        ) from error


def require_few_blanks(count: int, path: Path, number: int) -> None:
    if count > limits.MAX_BLANK_LINES:
        raise LmbucketError(
            f"{place(path, number)}: over the limit of {limits.MAX_BLANK_LINES:,} blank lines in a "
            "row; check the file"
        )


def whole_lines(pieces: Iterator[str], path: Path, first: int = 1) -> Iterator[Line]:
    """Joins pieces into lines, without their ends. A line that was skipped as bad is blank."""
    longest = limits.MAX_LINE_CHARACTERS
    new_tuple = tuple.__new__
    last_filled = first - 1
    for number, piece in enumerate(pieces, first):
        text = piece
        if text[-1] != "\n" or len(text) > longest:
            parts = [text]
            size = len(text)
            while size <= longest and text[-1] != "\n" and (text := next(pieces, "")):
                parts.append(text)
                size += len(text)
            if size - text.endswith("\n") > longest:
                raise LmbucketError(
                    f"{place(path, number)}: longer than the limit of {longest:,} characters; "
                    "break it into lines"
                )
            text = "".join(parts)
        if "\0" in text:
            text = "\n"
        if not text.isspace():
            last_filled = number
        elif number % 256 == 0:  # often enough, and cheaper than a call for each blank line
            require_few_blanks(number - last_filled, path, number)
        yield new_tuple(Line, (text.removesuffix("\n"), path, number))  # Line's own call is slow


def file_lines(path: Path, encoding: str | None = None) -> Iterator[Line]:
    return whole_lines(file_pieces(path, encoding), path)


def read_lines(source: str | Path, encoding: str | None = None) -> Iterator[Line]:
    """Yields the lines of a file, a folder or "-", without their ends: LF, CRLF or CR alone."""
    return chain.from_iterable(file_lines(path, encoding) for path in data_files(source))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Returns a whole file, with "\\n" line ends.

    U+FEFF is removed only at the start, since a token may hold it.
    """
    whole = io.StringIO()
    for text in file_pieces(Path(path), encoding, keeps_marks=True):
        whole.write(text)
        if whole.tell() > limits.MAX_WHOLE_FILE_CHARACTERS:
            raise LmbucketError(
                f"{place(Path(path))} is over the limit of {limits.MAX_WHOLE_FILE_CHARACTERS:,} "
                "characters for a file that is read whole; for a corpus, use `lmbucket prepare`"
            )
    return whole.getvalue()


def _repeated(runs: list[tuple[Line, int]]) -> Iterator[Line]:
    for first, count in runs:
        yield first
        for offset in range(1, count):
            yield Line(first.text, first.path, first.number + offset)


def peek(lines: Iterator[Line], wanted: int) -> tuple[list[Line], Iterator[Line]]:
    """Returns up to `wanted` first non-blank lines, and an iterator over all the lines."""
    filled: list[Line] = []
    runs: list[tuple[Line, int]] = []  # of equal lines, so that many blank ones cost no memory
    for line in lines:
        first, count = runs[-1] if runs else (line, 0)
        if count and line == (first.text, first.path, first.number + count):
            runs[-1] = first, count + 1
        else:
            runs.append((line, 1))
        if line.text.strip():
            filled.append(line)
            if len(filled) == wanted:
                break
    return filled, chain(_repeated(runs), lines)
