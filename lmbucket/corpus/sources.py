"""From a path to bytes: folders, standard input and compression."""

import bz2
import gzip
import io
import logging
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError

log = logging.getLogger(__name__)

STDIN = Path("-")
STORE_MANIFEST = "store.json"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_CHUNK = 1 << 18
_SIGNATURE_BYTES = 10
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, spreadsheet or Word file",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "an RTF file",
}


def place(path: Path, number: int | None = None) -> str:
    """A file, or a line of it, as messages name it."""
    name = "standard input" if path == STDIN else str(path)
    return name if number is None else f"{name}, line {number}"


def is_store(path: str | Path) -> bool:
    """Whether this is a store's folder, whole or not."""
    return any((Path(path) / name).is_file() for name in (STORE_MANIFEST, "tokens.bin"))


def data_files(path: str | Path) -> list[Path]:
    """The file itself, or the files under a folder, sorted, without hidden ones and stores."""
    if not os.fspath(path):
        raise LmbucketError("an input path is empty; name a file or a folder")
    path = Path(path)
    if path == STDIN:
        return [path]
    if not path.exists():
        raise LmbucketError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    if is_store(path):
        raise LmbucketError(f"{path} is a prepared store; give the text that it was made from")
    files = list(_walk(path, set()))
    if not files:
        raise LmbucketError(f"the folder {path} holds no data files; check the path")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links may form a loop
        return
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        name = entry.name.lower()
        if name.startswith((".", "~$")) or name.endswith("~") or name in _SYSTEM_FILES:
            continue
        if not entry.is_dir():
            yield entry
        elif is_store(entry):
            log.info("%s is a store, not text, and is skipped", entry)
        else:
            yield from _walk(entry, seen)


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)


def read_chunks(path: Path) -> Iterator[bytes]:
    """Decompressed bytes as they arrive; the first chunk holds any byte-order mark whole."""
    with ExitStack() as stack:
        stream: Any = _stdin() if path == STDIN else stack.enter_context(path.open("rb"))
        head = stream.readline(_SIGNATURE_BYTES)
        for signature, opener in _DECOMPRESSORS.items():
            if re.match(signature, head):
                stream = stack.enter_context(opener(io.BufferedReader(_Rejoined(head, stream))))
                head = stream.readline(_SIGNATURE_BYTES)
                break
        for signature, name in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise LmbucketError(
                    f"{place(path, 1)}: this is {name}, not text; unpack it or save it as text"
                )
        yield head
        yield from iter(lambda: stream.read1(_CHUNK), b"")


def _stdin() -> Any:
    if sys.stdin is None:
        raise LmbucketError("standard input is closed; name a file instead")
    if hasattr(sys.stdin, "buffer"):
        return sys.stdin.buffer
    return io.BytesIO(sys.stdin.read().encode())  # a notebook's, or a StringIO
