"""The JSON header that says what a stored thing is and which format version it has."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import write_atomically

T = TypeVar("T")


class NewerFormatError(LmbucketError):
    """The data is whole, but a later release wrote it."""


def encode_manifest(kind: str, version: int, content: Any) -> bytes:
    fields = {"format": f"lmbucket-{kind}", "version": version, **msgspec.to_builtins(content)}
    return msgspec.json.format(msgspec.json.encode(fields), indent=1) + b"\n"


def decode_manifest(raw: bytes | str, place: Path, kind: str, version: int, shape: type[T]) -> T:
    """Checks the format and version, and returns the fields converted to `shape`."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
        stated = fields.get("version")
        if fields.pop("format", None) != f"lmbucket-{kind}" or not isinstance(stated, int):
            raise LmbucketError(f"{place} does not describe an lmbucket {kind}; check the path")
        if stated > version:
            raise NewerFormatError(
                f"{place} has {kind} format version {stated}, and this release reads up to "
                f"{version}; upgrade lmbucket"
            )
        return msgspec.convert(fields, shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LmbucketError(f"{place} is damaged ({error}); restore or remake it") from error


def write_manifest(path: Path, kind: str, version: int, content: Any) -> None:
    write_atomically(path, encode_manifest(kind, version, content))


def read_manifest(path: Path, kind: str, version: int, shape: type[T]) -> T:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise LmbucketError(
            f"cannot read {path}: {error.strerror}; is {path.parent} a whole lmbucket {kind}?"
        ) from error
    return decode_manifest(raw, path, kind, version, shape)
