"""From bytes to numbered lines. All text that lmbucket reads is decoded here."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.sources import STDIN, data_files, place

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_PIECE = 1 << 16  # characters
_DOCUMENTS = {
    b"PK\x03\x04": "a zip archive, spreadsheet or Word file, not text; save it as text",
    b"%PDF-": "a PDF file, not text; save it as text",
    b"{\\rtf": "an RTF file, not text; save it as text",
    b"PAR1\x15": "Parquet, which serves as a corpus or a table, and only as a plain file; name one",
}

# U+FFFE is no character, so it can stand for bad bytes until the line that holds them is known.
codecs.register_error("lmbucket", lambda error: ("\ufffe", error.end))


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


def codec_name(encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")  # also refuses codecs that are not for text, as base64
        return codecs.lookup(encoding or "utf-8").name
    except (LookupError, ValueError) as error:
        raise LmbucketError(
            f"unknown --encoding {encoding!r}; use a name such as utf-8, cp1252 or utf-16-le"
        ) from error


def _open_text(path: Path, encoding: str, stack: ExitStack) -> tuple[io.TextIOWrapper, str]:
    """The file, and the encoding that its first bytes suggest."""
    if path != STDIN:  # by number, so that xopen goes by the content and not by the name
        source: Any = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
    elif sys.stdin is None:
        raise LmbucketError("standard input is closed; name a file instead")
    else:  # a notebook's has no buffer
        source = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
        source = source if hasattr(source, "peek") else io.BufferedReader(source)
    unpacked: Any = xopen(source, "rb", threads=0)
    head = unpacked.peek(8)
    for signature, problem in _DOCUMENTS.items():
        if head.startswith(signature):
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


def file_pieces(path: Path, encoding: str | None, bad: BadRecords | None = None) -> Iterator[str]:
    """Lines with their "\\n", long ones in parts. A bad piece that is skipped holds a NUL."""
    number, codec, last_bad = 1, codec_name(encoding), 0
    try:
        with ExitStack() as stack:
            file, guess = _open_text(path, codec, stack)
            while text := file.readline(_PIECE):
                if "\0" in text or "\ufffe" in text:
                    if number > last_bad:
                        error = _unreadable(place(path, number), file.encoding, guess, "\0" in text)
                        (bad or BadRecords()).meet(error)
                    text, last_bad = text.replace("\ufffe", "\0"), number
                number += text[-1] == "\n"
                if text := text.replace("\ufeff", ""):
                    yield text
    except (LmbucketError, MemoryError):
        raise
    except UnicodeError as error:
        raise _unreadable(place(path, number), codec, codec, False) from error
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
    """Without their ends. One that was skipped as bad is blank."""
    longest, new, last_filled = limits.MAX_LINE_CHARACTERS, tuple.__new__, first - 1
    for number, text in enumerate(pieces, first):
        if text[-1] != "\n" or len(text) > longest:
            parts, size = [text], len(text)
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
        elif not number & 0xFF:
            require_few_blanks(number - last_filled, path, number)
        yield new(Line, (text.removesuffix("\n"), path, number))  # Line's own call is slow


def file_lines(path: Path, encoding: str | None = None) -> Iterator[Line]:
    return whole_lines(file_pieces(path, encoding), path)


def read_lines(source: str | Path, encoding: str | None = None) -> Iterator[Line]:
    """The lines of a file, a folder or "-", without their ends. Only LF, CRLF and CR end one."""
    return chain.from_iterable(file_lines(path, encoding) for path in data_files(source))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A whole file, with "\\n" line ends."""
    whole = io.StringIO()
    for text in file_pieces(Path(path), encoding):
        whole.write(text)
        if whole.tell() > limits.MAX_WHOLE_FILE_CHARACTERS:
            raise LmbucketError(
                f"{place(Path(path))} is over the limit of {limits.MAX_WHOLE_FILE_CHARACTERS:,} "
                "characters for a file that is read whole; for a corpus, use `lmbucket prepare`"
            )
    return whole.getvalue()


def peek(lines: Iterator[Line], wanted: int) -> tuple[list[Line], Iterator[Line]]:
    """Up to `wanted` first non-blank lines, and an iterator that still yields every line."""
    found: list[Line] = []
    parts: list[Iterator[Line]] = []
    first = last = None
    for last in lines:
        first = first or last.number
        if last.text.strip():
            found.append(last)
            if len(found) == wanted:
                break
    if first and last:  # blank lines are made again, so that any number of them costs no memory
        by_number, path = {line.number: line for line in found}, last.path
        numbers = range(first, last.number + 1)
        parts.append(by_number.get(number) or Line("", path, number) for number in numbers)
    return found, chain(*parts, lines)
