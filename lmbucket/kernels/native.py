"""Loads the build of the C kernels that suits this CPU, and hands it NumPy arrays."""

import ctypes
import importlib.util
import math
import os
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from lmbucket.errors import LmbucketError, require_choice

COUNT, FLOAT, POINTER = ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
VARIANTS = ("portable", "avx2", "avx512")  # slowest first
Precision = Literal["float32", "bf16", "int16", "int8"]
Pair = tuple[np.ndarray, np.ndarray]
BYTES_PER_WEIGHT = {"float32": 4, "bf16": 2, "int16": 2, "int8": 1}
_ALIGNMENT = 16  # floats in a cache line

# The result, then the arguments.
_SIGNATURES: dict[str, list[Any]] = {
    **{f"runs_{name}": [COUNT] for name in (*VARIANTS, "bf16")},
    "cpu_has_bf16": [COUNT],
    "use_vnni": [COUNT, COUNT],
    "compiler": [ctypes.c_char_p],
    "packed_size": [COUNT, POINTER],
    "pack": [None, COUNT, POINTER, POINTER, COUNT, POINTER],
    "smallest_exact_format": [COUNT, POINTER, COUNT],
    "unpack_columns": [None, POINTER, COUNT, POINTER, POINTER],
    "multiply": [None, COUNT, POINTER],
    "recurrent_forward": [None, COUNT, POINTER],
    "recurrent_backward": [None, COUNT, POINTER],
    "attention_scratch_size": [COUNT, POINTER],
    "attend": [None, COUNT, POINTER],
    "layer_norm_scratch_size": [COUNT, COUNT],
    "layer_norm_forward": [None, COUNT, POINTER],
    "layer_norm_backward": [None, COUNT, POINTER, POINTER],
    "output_scratch_size": [COUNT, POINTER, COUNT],
    "output_layer": [None, COUNT, POINTER],
    "cache_chances": [None, COUNT, POINTER],
    "log_softmax": [None, *[COUNT] * 3, POINTER],
    "draw_words": [None, *[COUNT] * 3, POINTER, FLOAT, POINTER, POINTER],
    "dropout": [None, *[COUNT] * 3, *[POINTER] * 3, FLOAT, COUNT, COUNT],
    "dot_rows": [None, *[COUNT] * 3, *[POINTER] * 4],
    "add_rows": [None, *[COUNT] * 2, *[POINTER] * 3],
    "put_rows": [None, COUNT, POINTER],
    "replay": [None, COUNT, COUNT, POINTER],
    "word_choice_scratch_bytes": [COUNT, COUNT],
    "choose_words": [None, POINTER],
    "sum_of_squares": [ctypes.c_double, COUNT, POINTER],
    "sgd_update": [None, COUNT, POINTER, POINTER],
    "adam_update": [None, COUNT, POINTER, POINTER],
}


def load_library(path: str) -> ctypes.CDLL:
    loaded = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@cache
def _build(name: str) -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"lmbucket.kernels._{name}")
    if spec is None or spec.origin is None:
        raise LmbucketError(
            f"the {name} kernels are missing. If {Path(__file__).parents[2]} is a checkout, which "
            "hides an installed lmbucket, run `pip install -e .` there; otherwise install it again"
        )
    return load_library(spec.origin)


@cache
def supported_variants() -> tuple[str, ...]:
    return tuple(name for name in VARIANTS if getattr(_build("portable"), f"runs_{name}")())


def variant() -> str:
    """The fastest build that this CPU runs, unless LMBUCKET_KERNELS names another."""
    name = os.environ.get("LMBUCKET_KERNELS") or supported_variants()[-1]
    require_choice("LMBUCKET_KERNELS value", name, supported_variants())
    return name


def library() -> ctypes.CDLL:
    return _build(variant())


def usable_precision(wanted: Precision) -> Precision:
    """`wanted`, or an error that says whether the CPU, the build or a setting lacks it."""
    require_choice("precision", wanted, get_args(Precision))
    if wanted != "bf16" or library().runs_bf16():
        return wanted
    if not library().cpu_has_bf16():
        problem = "this CPU has no AVX-512 BF16; leave it out"
    elif variant() != "avx512":
        problem = f"LMBUCKET_KERNELS={variant()} chooses kernels without it; unset that"
    else:
        problem = (
            f"the kernels were built by {library().compiler().decode().strip()}, which leaves it "
            "out; install lmbucket again with CC set to gcc 10 or later"
        )
    raise LmbucketError(f"cannot run in precision bf16: {problem}")


def require_trainable(precision: Precision) -> None:
    if precision == "int8":
        raise LmbucketError(
            "precision int8 is for scoring and generating, and too coarse for gradients; train in "
            "int16 or float32"
        )


def fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    """Part of a ctypes structure's `_fields_`."""
    return [(name, kind) for name in names]


def start_of(array: np.ndarray) -> int:
    # The field after the object's header. `array.ctypes.data` runs Python code, which on the cold
    # caches that a kernel leaves behind added up to 2% of a step.
    return POINTER.from_address(id(array) + object.__basicsize__).value or 0


def address(array: np.ndarray | None, dtype: type = np.float32) -> int | None:
    if array is None:
        return None
    if array.dtype != dtype or not array.flags.c_contiguous:
        raise TypeError(f"a kernel needs a dense {np.dtype(dtype)} array, not this {array.dtype}")
    return start_of(array)


def strided_rows(array: np.ndarray) -> tuple[int, int]:
    """The address and stride of dense rows, which may have gaps between them."""
    if array.dtype != np.float32 or (array.strides[1] != 4 and array.shape[1] > 1):
        raise TypeError(f"a kernel needs dense float32 rows, not this {array.dtype} array")
    return start_of(array), array.strides[0] // 4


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
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the memory, and its last use

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        memory, last = self._arrays.get(name, (None, None))
        if last is not None and last.shape == shape:
            return last
        size = math.prod(shape)
        if memory is None or memory.size < size:
            # Room to spare costs nothing until it is touched.
            raw = np.empty(size + size // 2 + _ALIGNMENT, np.float32)
            memory = raw[-raw.ctypes.data // 4 % _ALIGNMENT :]
        array = memory[:size].reshape(shape)
        self._arrays[name] = memory, array
        return array
