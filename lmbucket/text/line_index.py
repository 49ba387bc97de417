"""Random access to a file's non-blank lines, at 8 bytes of memory each."""

import io
import os
import stat
import tempfile
import time
import weakref
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log
from lmbucket.text import limits
from lmbucket.text.lines import codec_name, file_lines

_CHUNK = 1 << 17
_CLOCK_TICK_NS = 20_000_000  # file times advance in steps of up to 10 ms


class _NotPlainError(Exception):
    """The bytes are not UTF-8 lines as they stand; the common reader decodes or refuses them."""


def _chunks(descriptor: int, stop: int) -> Iterator[bytes]:
    for start in range(0, stop, _CHUNK):
        yield os.pread(descriptor, min(_CHUNK, stop - start), start)


def _text(raw: bytes) -> str:
    return raw.decode().replace("\ufeff", "").strip()


def _line_starts(block: bytes) -> np.ndarray:
    try:
        if not block.isascii() and "\ufffe" in block.decode():
            raise _NotPlainError
    except UnicodeDecodeError:
        raise _NotPlainError from None
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero((codes == ord("\n")) | (codes == ord("\r")))
    starts = np.concatenate([[0], ends[:-1] + 1])
    filled = starts < ends
    # A line that opens with a visible ASCII character is not blank; only others need a look.
    for n in np.flatnonzero(filled & ((codes[starts] <= ord(" ")) | (codes[starts] > 127))):
        filled[n] = bool(_text(block[starts[n] : ends[n]]))
    return starts[filled]


def _stamp(file: int | str) -> tuple[int, ...]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _settled_stamp(descriptor: int) -> tuple[int, ...]:
    """Returns the file's stamp, so late that any further write must change the file's times."""
    stamp = _stamp(descriptor)
    if abs(time.time_ns() - stamp[-1]) < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)
    return stamp


class LineIndex:
    """Plain UTF-8 is read where it lies; any other file is decoded to a temporary one first.

    No file position is kept, so threads and forks may share an index. Every read checks that the
    file still holds what was indexed.
    """

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.path = Path(path)
        self._encoding = encoding
        self._absolute = str(self.path.absolute())
        with self._open() as descriptor:
            self._stamp = _settled_stamp(descriptor)
            self.size = self._stamp[0]
            try:
                if codec_name(encoding) != "utf-8":
                    raise _NotPlainError
                self.checksum = self._scan(descriptor, limits.MAX_LINE_CHARACTERS)
                self._plain = self._keep(descriptor)
                self._in_place = True
            except _NotPlainError:
                self._plain = self._decode()
                self._in_place = False
                self._scan(self._plain, -1)
                self.checksum = self._checksum(descriptor)
        self._require_unchanged()

    def _keep(self, descriptor: int) -> int:
        kept = os.dup(descriptor)
        weakref.finalize(self, os.close, kept)
        return kept

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._absolute, self._encoding)  # a descriptor cannot be copied

    @contextmanager
    def _open(self) -> Iterator[int]:
        try:
            descriptor = os.open(self._absolute, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
            try:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise LmbucketError(
                        f"{self.path} is a folder or a pipe, and random access needs one file; "
                        "name a file"
                    )
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise LmbucketError(
                f"cannot read {self.path}: {error.strerror}; check the path and its permissions"
            ) from error

    def _scan(self, descriptor: int, longest: int) -> int:
        """Finds the lines, and returns the checksum of the bytes."""
        checksum = 0
        self._starts = array("q")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            offset = file.seek(0)
            while block := file.read(_CHUNK):
                rest = file.readline(longest)
                block += rest
                if b"\0" in block or len(rest) == longest:
                    raise _NotPlainError
                checksum = zlib.crc32(block, checksum)
                self._starts.frombytes((_line_starts(block + b"\n") + offset).tobytes())
                offset += len(block)
        self._starts.append(offset)
        return checksum

    def _decode(self) -> int:
        try:
            with tempfile.TemporaryFile("w", encoding="utf-8", newline="") as file:
                file.writelines(line.text + "\n" for line in file_lines(self.path, self._encoding))
                file.flush()
                descriptor = self._keep(file.fileno())
        except OSError as error:
            raise LmbucketError(
                f"cannot decode {self.path} into {tempfile.gettempdir()}: {error.strerror}; point "
                "TMPDIR at a disk with room, or save the file as uncompressed UTF-8"
            ) from error
        log.info("%s is not plain UTF-8, so it is read from a temporary copy", self.path)
        return descriptor

    def _checksum(self, descriptor: int) -> int:
        checksum = 0
        for chunk in _chunks(descriptor, self.size):
            checksum = zlib.crc32(chunk, checksum)
        return checksum

    def _require_unchanged(self) -> None:
        try:
            if _stamp(self._absolute) == self._stamp:
                return
        except OSError:
            pass  # opening it says why
        with self._open() as descriptor:
            stamp = _settled_stamp(descriptor)
            if stamp[0] != self.size:
                change = f"its size was {self.size:,} bytes and is now {stamp[0]:,}"
            elif self._checksum(descriptor) != self.checksum:
                change = "its size is the same, but not its content"
            else:  # only touched, or replaced by a copy, which is then the file to read and watch
                if self._in_place:
                    os.dup2(descriptor, self._plain, inheritable=False)
                self._stamp = stamp
                return
        raise LmbucketError(
            f"{self.path} changed after it was indexed ({change}); restore it, or open it again"
        )

    def __len__(self) -> int:
        return len(self._starts) - 1

    def text(self, index: int) -> str:
        """Returns a line without the white space around it; `index` is from 0 up to the length."""
        start, stop = self._starts[index : index + 2]
        self._require_unchanged()
        raw = os.pread(self._plain, stop - start, start)
        return _text(raw)  # whatever lies between two non-blank lines is blank

    def line_number(self, index: int) -> int:
        """Returns a line's number, for messages only: it is counted from the file's start."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        chunks = _chunks(self._plain, self._starts[index])
        breaks = sum(newlines.decode(chunk.decode("latin-1")).count("\n") for chunk in chunks)
        return 1 + breaks + len(newlines.decode("", final=True))
