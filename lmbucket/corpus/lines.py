"""From bytes to numbered lines. All text that lmbucket reads is decoded here."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain, count, repeat
from pathlib import Path
from typing import NamedTuple

from lmbucket.corpus import limits
from lmbucket.corpus.sources import READ_ERRORS, data_files, place, read_chunks
from lmbucket.errors import LmbucketError

log = logging.getLogger(__name__)

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN = ("cp1252", "iso8859-1", "iso8859-15", "mac-roman")


class Line(NamedTuple):
    text: str
    path: Path
    number: int


def codec_name(encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")  # also refuses codecs that are not for text, as base64
        return codecs.lookup(encoding or "utf-8").name
    except (LookupError, ValueError) as error:
        raise LmbucketError(
            f"unknown --encoding {encoding!r}; use a name such as utf-8, cp1252 or utf-16-le"
        ) from error


def _decode(path: Path, encoding: str | None) -> Iterator[str]:
    """Pieces of text with "\\n" line ends and without byte-order marks."""
    codec, number = codec_name(encoding), 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        chunks = read_chunks(path)
        head = next(chunks)
        codec = next((name for mark, name in _MARKS.items() if head.startswith(mark)), codec)
        if codec in _WESTERN:
            codec, chunks = _unless_utf8(path, codec, chain([head], chunks))
            head = b""
        decoder = codecs.getincrementaldecoder(codec)()
        for chunk in chain([head], chunks, [None]):
            final = chunk is None
            text = newlines.decode(decoder.decode(chunk or b"", final), final)
            # U+FFFE is a byte-order mark read the wrong way round.
            for sign in ("\0", "\ufffe"):
                if sign in text:
                    number += text.count("\n", 0, text.index(sign))
                    raise LmbucketError(
                        f"{place(path, number)}: binary data ({sign!r}), not {codec} text; remove "
                        "it, or for UTF-16 without a byte-order mark give --encoding utf-16-le"
                    )
            number += text.count("\n")
            yield text.replace("\ufeff", "")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(codec, "replace")
            number += newlines.decode(before, True).count("\n")
        raise LmbucketError(
            f"{place(path, number)}: not {codec} text (a binary file, or another encoding); save "
            "it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from error
    except READ_ERRORS as error:
        if isinstance(error, OSError) and error.errno:
            raise LmbucketError(
                f"cannot read {place(path)}: {error.strerror}; check the path and its permissions"
            ) from error
        raise LmbucketError(
            f"{place(path, number)}: the compressed data is cut short or damaged ({error}); "
            "copy or download the file again"
        ) from error


def _unless_utf8(path: Path, codec: str, chunks: Iterator[bytes]) -> tuple[str, Iterator[bytes]]:
    """One --encoding serves all of a command's files, and would garble a UTF-8 one among them."""
    start = next(chunks) + next(chunks, b"")
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    if re.search(r"[^\0-\x7f]", text) and "\ufffd" not in text:
        log.warning("%s is UTF-8, so it is read as that and not as %s", place(path), codec)
        codec = "utf-8"
    return codec, chain([start], chunks)


def _split_lines(path: Path, encoding: str | None) -> Iterator[list[str]]:
    unfinished: list[str] = []
    size, number = 0, 1
    for text in _decode(path, encoding):
        lines = text.split("\n")
        size += len(lines[0])
        if size > limits.MAX_LINE_CHARACTERS:
            raise LmbucketError(
                f"{place(path, number)}: longer than the limit of "
                f"{limits.MAX_LINE_CHARACTERS:,} characters; break it into lines"
            )
        unfinished.append(lines[0])
        if len(lines) > 1:
            lines[0], unfinished = "".join(unfinished), [lines.pop()]
            size, number = len(unfinished[0]), number + len(lines)
            yield lines
    if size:
        unfinished = ["".join(unfinished)]
        yield unfinished


def file_lines(path: Path, encoding: str | None = None) -> Iterator[Line]:
    texts = chain.from_iterable(_split_lines(path, encoding))
    # tuple.__new__ is Line's constructor without a Python call for each line.
    return map(tuple.__new__, repeat(Line), zip(texts, repeat(path), count(1)))


def read_lines(source: str | Path, encoding: str | None = None) -> Iterator[Line]:
    """The lines of a file, a folder or "-", without their ends. Only LF, CRLF and CR end one."""
    return chain.from_iterable(file_lines(path, encoding) for path in data_files(source))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A whole file, with "\\n" line ends."""
    pieces, size = [], 0
    for text in _decode(Path(path), encoding):
        pieces.append(text)
        size += len(text)
        if size > limits.MAX_WHOLE_FILE_CHARACTERS:
            raise LmbucketError(
                f"{place(Path(path))} is over the limit of {limits.MAX_WHOLE_FILE_CHARACTERS:,} "
                "characters for a file that is read whole; for a corpus, use `lmbucket prepare`"
            )
    return "".join(pieces)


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


def filled_files(source: str | Path, encoding: str | None) -> Iterator[tuple[Path, Iterator[Line]]]:
    """Each file with its lines. An empty file is an error, unless others stand in its folder."""
    files, filled = data_files(source), False
    for path in files:
        lines = file_lines(path, encoding)
        first = next(lines, None)
        if first:
            filled = True
            yield path, chain([first], lines)
        elif len(files) > 1:
            log.warning("%s is empty", path)
    if not filled:
        empty = place(files[0], 1) if len(files) == 1 else f"every file in {source}"
        raise LmbucketError(f"{empty}: the file is empty; check the path")
