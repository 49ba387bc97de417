"""Named arrays with a JSON header and a checksum, in one safetensors file."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import atomic_path

_LENGTH_BYTES = 8
_SLAB_VALUES = 1 << 20
_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredArray:
    """An array that takes no memory: `np.asarray` reads it, each time anew."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    read_slabs: Callable[[Sequence[slice]], Iterator[np.ndarray]] | None = None

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def viewed(self, view: Callable[[np.ndarray], np.ndarray]) -> "StoredArray":
        """Returns the slice or transpose that `view` takes, still without reading it."""
        shape = view(np.broadcast_to(np.float32(0), self.shape)).shape
        return StoredArray(shape, lambda: view(self.read()))


def row_slabs(array: np.ndarray | StoredArray, slabs: Sequence[slice]) -> Iterator[np.ndarray]:
    """Yields each slice of the rows. Straight from a file, only that slice takes memory."""
    if isinstance(array, StoredArray) and array.read_slabs:
        return array.read_slabs(slabs)
    whole = np.asarray(array)
    return (whole[rows] for rows in slabs)


def small_slabs(array: np.ndarray | StoredArray) -> Iterator[np.ndarray]:
    """Yields the whole array, in at least one slab. Equal shapes are cut alike."""
    size = math.prod(array.shape)
    if size <= _SLAB_VALUES:
        return iter([np.asarray(array)])
    step = max(1, len(array) * _SLAB_VALUES // size)
    return row_slabs(array, [slice(start, start + step) for start in range(0, len(array), step)])


def _checksum(arrays: Mapping[str, Any], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        array = arrays[name]
        for number, slab in enumerate(small_slabs(array)):
            if number == 0:
                digest.update(f"{name}{slab.dtype.str}{array.shape}".encode())
            digest.update(slab.reshape(-1).data)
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
    except (SafetensorError, OSError, TypeError, ValueError, KeyError) as error:
        raise LmbucketError(
            f"cannot read {path} ({error}): it is missing or damaged, or not of floats; restore it"
        ) from error


class _OpenFile:
    """A safetensors file that stays open, so it may be moved or replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path):
            self._opened = path.stat()
            self._place = path.absolute()
            # Mapped pages would stay in memory.
            self.tensors = safe_open(path, framework="numpy", backend="pread")

    def _require_unchanged(self) -> None:
        with suppress(OSError):
            now = self._place.stat()
            marks = {(status.st_mtime_ns, status.st_size) for status in (now, self._opened)}
            if os.path.samestat(now, self._opened) and len(marks) > 1:
                raise LmbucketError(
                    f"{self._path} was written to after it was opened; load it again"
                )

    def _reopen(self) -> BinaryIO | None:
        """Returns None if the file is no longer in its place."""
        with suppress(OSError):
            file = self._place.open("rb")
            if os.path.samestat(os.fstat(file.fileno()), self._opened):
                return file
            file.close()
        return None

    def read(self, name: str) -> np.ndarray:
        self._require_unchanged()
        with _reading(self._path):
            return self.tensors.get_tensor(name)

    def read_slabs(self, name: str, slabs: Sequence[slice]) -> Iterator[np.ndarray]:
        self._require_unchanged()
        is_float = self.tensors.get_slice(name).get_dtype() in _FLOAT_TYPES
        file = self._reopen() if is_float else None
        if file is None:
            yield from row_slabs(self.read(name), slabs)
            return
        with file, _reading(self._path):
            yield from self._read_rows(file, name, slabs)
        self._require_unchanged()

    def _read_rows(self, file: BinaryIO, name: str, slabs: Sequence[slice]) -> Iterator[np.ndarray]:
        """The library would read the whole array for each slice, and does not say where it lies."""
        described = self.tensors.get_slice(name)
        dtype = np.dtype(_FLOAT_TYPES[described.get_dtype()])
        count, *row_shape = described.get_shape()
        row_bytes = math.prod(row_shape) * dtype.itemsize
        index_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        index = json.loads(file.read(min(index_bytes, self._opened.st_size)))
        first_byte = _LENGTH_BYTES + index_bytes + index[name]["data_offsets"][0]
        for rows in slabs:
            start, stop, _ = rows.indices(count)
            file.seek(first_byte + start * row_bytes)
            content = file.read((stop - start) * row_bytes)
            yield np.frombuffer(content, dtype).reshape(stop - start, *row_shape)

    def array(self, name: str) -> StoredArray:
        shape = tuple(self.tensors.get_slice(name).get_shape())
        return StoredArray(shape, partial(self.read, name), partial(self.read_slabs, name))


def open_safetensors(path: Path) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Returns the arrays and the metadata of anyone's safetensors file.

    The file stays open, so it may be moved or replaced.
    """
    file = _OpenFile(path)
    names = file.tensors.keys()
    return {name: file.array(name) for name in names}, file.tensors.metadata() or {}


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
