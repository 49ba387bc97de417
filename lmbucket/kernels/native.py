"""Loads the build of the C kernels that suits this CPU, and hands it NumPy arrays."""

import ctypes
import importlib.util
import math
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, unknown_choice

COUNT, FLOAT, POINTER = ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
VARIANTS = ("portable", "avx2")
_ALIGNMENT = 16  # floats in a cache line

_SIGNATURES: dict[str, list[Any]] = {
    "use_sgemm": [POINTER],
    "matrix_product": [COUNT] * 6 + [POINTER, POINTER, FLOAT, POINTER],
    "lstm_forward": [COUNT, POINTER],
    "lstm_backward": [COUNT, POINTER, POINTER],
    "output_layer": [COUNT, POINTER],
    "dropout": [COUNT, POINTER, FLOAT, COUNT],
    "add_rows": [COUNT] * 2 + [POINTER] * 3,
    "sum_of_squares": [COUNT] * 3 + [POINTER] * 2,
    "sgd_update": [COUNT] * 3 + [POINTER] * 3 + [FLOAT] * 2,
    "adamw_update": [COUNT] * 2 + [POINTER] * 4 + [FLOAT] * 6,
}


def _installed(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise LmbucketError(
            f"{module} is missing. If {Path(__file__).parents[2]} is a checkout, which hides an "
            "installed lmbucket, run `pip install -e .` there; otherwise install lmbucket again"
        )
    return Path(spec.origin)


@cache
def blas() -> ctypes.CDLL:
    """An OpenBLAS of our own, on one thread: its pool and ours would spin against each other."""
    folder = _installed("scipy_openblas32").parent / "lib"
    loaded = ctypes.CDLL(str(next(folder.glob("libscipy_openblas*.so"))))
    loaded.scipy_openblas_set_num_threads(1)
    return loaded


@cache
def load_library(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for name, arguments in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes = arguments
        function.restype = ctypes.c_double if name == "sum_of_squares" else None
    loaded.use_sgemm(blas().scipy_cblas_sgemm)
    return loaded


@cache
def _variant(name: str | None) -> ctypes.CDLL:
    supported: tuple[str, ...] = VARIANTS[:1]
    if name != "portable" and _variant("portable").cpu_has_avx2():
        supported = VARIANTS[:2]
    if name and name not in supported:
        raise unknown_choice("LMBUCKET_KERNELS value", name, supported)
    return load_library(_installed(f"lmbucket.kernels._{name or supported[-1]}"))


def library() -> ctypes.CDLL:
    """The fastest build that this CPU runs, unless LMBUCKET_KERNELS names another."""
    return _variant(os.environ.get("LMBUCKET_KERNELS"))


def address(array: np.ndarray | None, dtype: type = np.float32) -> int | None:
    if array is None:
        return None
    if array.dtype != dtype or not array.flags.c_contiguous:
        raise TypeError(f"a kernel needs a dense {np.dtype(dtype)} array, not this {array.dtype}")
    return array.ctypes.data


def check_ids(ids: np.ndarray, size: int) -> None:
    """MXNet would clip a stray id in silence, and a kernel would read out of bounds."""
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        stray = ids[(ids < 0) | (ids >= size)].flat[0]
        raise LmbucketError(
            f"id {stray} is outside the model's vocabulary of {size}; encode the text with the "
            "model's own tokenizer"
        )


class Workspace:
    """Named scratch arrays that grow to the largest size asked for, and are then reused."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < size:
            # Room to spare costs nothing until it is touched.
            raw = np.empty(size + size // 2 + _ALIGNMENT, np.float32)
            self._buffers[name] = raw[-raw.ctypes.data // 4 % _ALIGNMENT :]
        return self._buffers[name][:size].reshape(shape)
