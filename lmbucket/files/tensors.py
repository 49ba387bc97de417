"""Named arrays with a JSON header and a checksum, in one safetensors file."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import atomic_path

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredArray:
    """An array that takes no memory: `np.asarray` reads it, each time anew."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def viewed(self, view: Callable[[np.ndarray], np.ndarray]) -> "StoredArray":
        """Returns the slice or transpose that `view` takes, still without reading it."""
        shape = view(np.broadcast_to(np.float32(0), self.shape)).shape
        return StoredArray(shape, lambda: view(self.read()))


def _checksum(arrays: Mapping[str, Any], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def write_tensors(path: Path, arrays: Mapping[str, np.ndarray], header: str = "{}") -> None:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"header": header, "sha256": _checksum(dense, header)}
    content = memoryview(safetensors.numpy.save(dense, metadata))
    # The library writes the metadata's keys in a random order, and equal weights should make equal
    # files. So the index at the file's start, after its length, is written again in a fixed order.
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    fields = json.loads(content[_LENGTH_BYTES:data_start].tobytes())
    index = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    index += b" " * (-len(index) % _LENGTH_BYTES)  # which keeps the arrays aligned
    with atomic_path(path) as written, written.open("wb") as file:
        file.write(len(index).to_bytes(_LENGTH_BYTES, "little") + index)
        file.write(content[data_start:])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, TypeError) as error:
        raise LmbucketError(
            f"cannot read {path} ({error}): it is missing or damaged, or not of floats; restore it"
        ) from error


def open_safetensors(path: Path) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Returns the arrays and the metadata of anyone's safetensors file.

    The file stays open, so it may be moved or replaced.
    """
    with _reading(path):
        opened = path.stat()
        place = path.absolute()
        file = safe_open(path, framework="numpy", backend="pread")  # mapped pages would stay

    def read(name: str) -> np.ndarray:
        with suppress(OSError):
            now = place.stat()
            if now.st_ino == opened.st_ino and now.st_mtime_ns != opened.st_mtime_ns:
                raise LmbucketError(f"{path} was written to after it was opened; load it again")
        with _reading(path):
            return file.get_tensor(name)

    names = file.keys()
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    arrays = {name: StoredArray(shapes[name], partial(read, name)) for name in names}
    return arrays, file.metadata() or {}


def _checked(path: Path, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    header = metadata.get("header", "")
    if metadata.get("sha256") != _checksum(arrays, header):
        raise LmbucketError(f"{path} is damaged (its checksum does not match); restore it")
    return header


def open_tensors(path: Path) -> dict[str, StoredArray]:
    """Returns the arrays that `write_tensors` wrote, or raises if any byte of them changed."""
    arrays, metadata = open_safetensors(path)
    _checked(path, arrays, metadata)
    return arrays


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """Returns the arrays in memory, checked as by `open_tensors`, and the header."""
    stored, metadata = open_safetensors(path)
    arrays = {name: array.read() for name, array in stored.items()}
    return arrays, _checked(path, arrays, metadata)
