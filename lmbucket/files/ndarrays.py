"""Reads MXNet's .params files.

MXNet's own reader believes every size in a file, so one damaged byte can make it take gigabytes.
Here no read goes past the file's end.
"""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.resources import require_memory

_LIST_MARK = 0x112
# What an array begins with: from MXNet 0.11, from 0.12, and in NumPy mode. Before, its axes did.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE = 0, 1
_DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?"]))
_MOST_AXES = 32


class _Reader:
    """It raises ValueError, LookupError or struct.error at whatever MXNet would not write."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._size = path.stat().st_size

    def named_arrays(self) -> dict[str, np.ndarray]:
        mark, _, count = self._numbers("QQQ")
        if mark != _LIST_MARK or count > self._size:
            raise ValueError("not a list of arrays")
        arrays = [self._array() for _ in range(count)]
        if self._number("Q") != count:
            raise ValueError("not a name for each array")
        names = [self._values((self._number("Q"),), "u1").tobytes().decode() for _ in arrays]
        if len(set(names)) < count:
            raise ValueError("a name is repeated")
        return dict(zip(names, arrays, strict=True))

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._file.read(struct.calcsize(f"<{layout}")))

    def _number(self, layout: str) -> int:
        return self._numbers(layout)[0]

    def _shape(self, axes: int, layout: str = "Q") -> tuple[int, ...]:
        if axes > _MOST_AXES:
            raise ValueError("too many axes")
        return self._numbers(layout * axes)

    def _values(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        count = math.prod(shape)
        if count * np.dtype(dtype).itemsize > self._size - self._file.tell():
            raise ValueError("an array is longer than the file")
        return np.fromfile(self._file, dtype, count).reshape(shape)

    def _array(self) -> np.ndarray:
        mark = self._number("I")
        storage = self._number("I") if mark in (_V2, _V3) else _DENSE
        if storage == _ROW_SPARSE:
            return self._row_sparse()
        if storage != _DENSE:
            raise ValueError("neither dense nor sparse by rows")
        is_marked = mark in (_V1, _V2, _V3)
        shape = self._shape(self._number("I")) if is_marked else self._shape(mark, "I")
        return self._values(shape, self._dtype())

    def _dtype(self) -> str:
        _device_type, _device_id, flag = self._numbers("III")
        return _DTYPES[flag]

    def _row_sparse(self) -> np.ndarray:
        """Reads an array that is sparse by rows, as GluonNLP's Big RNN's tables are, as dense."""
        stored_shape = self._shape(self._number("I"))
        shape = self._shape(self._number("I"))
        dtype = self._dtype()
        index_dtype = _DTYPES[self._number("I")]
        index_shape = self._shape(self._number("I"))
        rows = self._values(stored_shape, dtype)
        row_numbers = self._values(index_shape, index_dtype)
        if stored_shape != (*index_shape, *shape[1:]) or np.any(row_numbers < 0):
            raise ValueError("the rows do not fit the array")
        require_memory(math.prod(shape) * rows.itemsize, str(self._path), "check the file")
        dense = np.zeros(shape, dtype)
        dense[row_numbers] = rows
        return dense


def read_ndarrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the dict that `mx.nd.save` wrote, as dense arrays."""
    if not path.is_file():
        raise LmbucketError(f"{path} does not exist; check the path")
    try:
        with path.open("rb") as file:
            return _Reader(file, path).named_arrays()
    except (ValueError, LookupError, struct.error) as error:
        raise LmbucketError(
            f"{path} is damaged, or is not what Gluon's save_parameters writes; restore it"
        ) from error
